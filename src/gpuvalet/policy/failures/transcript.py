"""A log's text, rid of what launchers, loggers and terminals add to it."""

import re
from bisect import bisect_right
from itertools import accumulate

_LONGEST_LINE = 4000
_JSON_LINE = re.compile(r'(?m)^ {0,40}(?:\[?\{ ?"|").*')
_JSON_ESCAPE = re.compile(r'\\(?:u001b\[[0-9;]{0,40}[A-Za-z]|u[0-9a-f]{4}|["\\/nrt])')
_PLAIN = {"\\n": "\n", "\\r": "\n", '\\"': '"', "\\\\": "\\", "\\/": "/"}
_PREFIXES = re.compile(
    r"""(?x)(?:\s{0,200}(?:
        \[[^\[\]]{1,80}\](?:<std(?:out|err)>)?:?                        # [rank0]:  [core.py:708]
      | \([^()]{0,60}pid=[^()]{1,60}\)                                  # Ray and vLLM
      | (?:\d{4}[-/])?\d\d[-/]\d\d[T\ ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?:?
      | [A-Z][a-z]{2}\ [\ \d]\d\ \d\d:\d\d:\d\d\ \S{1,64}\ \S{1,64}:    # the journal
      | (?:ERROR|WARNING|INFO)(?=\ \d\d-\d\d)
      | std(?:out|err)\ [FP]\ | \d{1,4}:\ | [\w.-]{1,40}\ {0,20}\|\      # Kubernetes, srun, Compose
      | \{?"\w{1,20}":\ ?" | ["│]
    )){0,8}"""
)
_NEW_ATTEMPT = re.compile(r"gpu: attempt \d+ of \d+")


class Transcript:
    """`packed` is the text in lower case with no white space, so that a message is found however it was wrapped."""

    def __init__(self, text: str) -> None:
        text = _JSON_LINE.sub(lambda line: _JSON_ESCAPE.sub(_unescaped, line[0]), text)
        text = _NEW_ATTEMPT.split(text)[-1]
        self.lines = [line for each in text.split("\n") if each and (line := _bare(each))]
        pieces = ["".join(line.lower().split()) for line in self.lines]
        self.packed = "".join(pieces)
        self._ends = list(accumulate(map(len, pieces)))

    def line_at(self, position: int) -> int:
        """The number of the line that holds this position of `packed`."""
        return bisect_right(self._ends, position)


def pattern(words: str) -> re.Pattern[str]:
    """For `Transcript.packed`: the spaces in it are only for the reader."""
    return re.compile(words.replace(" ", ""))


def shortened(line: str) -> str:
    """What is said of an error stands at the start of its line, or after a progress bar at the end."""
    return line if len(line) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE // 2]} {line[-_LONGEST_LINE // 2 :]}"


def _unescaped(found: re.Match[str]) -> str:
    return _PLAIN.get(found[0], "" if found[0].startswith("\\u001b") else " ")


def _bare(line: str) -> str:
    prefixes = _PREFIXES.match(line)
    return line[prefixes.end() if prefixes else 0 :].strip(" \t│").removesuffix('",')
