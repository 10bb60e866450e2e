"""How a run went on after a message: an error that it outlived is not why it failed."""

import re
from bisect import bisect_right

from gpuvalet.policy.failures.transcript import Transcript, shortened

_SOME, _LONG = 3, 10  # lines of progress; a dying run's other ranks, and its last progress bar, print a few
_MOST_ERRORS = 200
_PROGRESS = re.compile(
    r"(?:step|epoch|iter(?:ation)?|batch|loss|acc(?:uracy)?)s?\W{0,4}\d|\d%\||it/s|s/it|/step|tokens/s|\" 200"
)
_NOT_PROGRESS = ("wandb:", 'File "')
_SUCCESS = re.compile(
    r"\b(?:done|finished|completed?|succe(?:ss|eded)\w*|saved|saving|final|best)\b|100%|\b(\d{1,9})/\1\b"
)
_EXCEPTION = r"(?:[a-z](?:Error|Exception)|\bException)(?:\(\w{1,40}\)| \(see above for traceback\))?"
_RAISED = re.compile(rf"{_EXCEPTION}:|what\(\):")
_ERROR = re.compile(
    rf"{_EXCEPTION}(?:: (?!\d*\.\d+(?:e-?\d+)?\W*$)|$)"
    r"|^KeyboardInterrupt|^Killed$|Segmentation fault|core dumped|what\(\):"
    r"|: (?:command )?not found$|: No such file or directory$|: Permission denied$|can't open file|panicked at"
    r"|(?:^|: )(?:[Ee]rror|ERROR|[Ff]atal(?: Python error)?|FATAL|CRITICAL)\b:? (?![\d.]+\b|rate)"
)
_MAY_BE_ERROR = re.compile(
    r"rror|RROR|xception|nterrupt|fault|dumped"
    r"|what\(|found|such file|denied|open file|ATAL|atal|CRIT|Killed|panic"
)
# What the other ranks, the workers and the launcher say once one process has died.
_FOLLOW_ON = re.compile(
    r"(?i)nccl|childfailed|distbackend|distnetwork|connection ?(?:reset|closed|refused)|broken ?pipe|eoferror"
    r"|calledprocess|process(?:exited|raised)"
    r"|engine ?(?:core|dead|process)|workerproc|exited unexpectedly|srun:|exitcode|core dumped"
)
_OF_THE_GPU = re.compile(r"(?i)cuda|gpu|memory|batch size")
_WARNS = re.compile(r"(?i)warn")
_HANDLED = re.compile(r"(?i)skipp|retry|caught|recover|fall(?:ing)? ?back|reducing|halving|trying (?:again|batch)")


class Course:
    def __init__(self, transcript: Transcript, *, has_failed: bool) -> None:
        self._lines, self._has_failed = list(map(shortened, transcript.lines)), has_failed
        errors = [n for n, line in enumerate(self._lines) if _MAY_BE_ERROR.search(line) and _ERROR.search(line)]
        self._errors = errors[-_MOST_ERRORS:]
        self._own_errors = [number for number in self._errors if not _FOLLOW_ON.search(self._lines[number])]
        unrelated = {number for number in self._own_errors if not _OF_THE_GPU.search(self._lines[number])}
        self._related_errors = [number for number in self._errors if number not in unrelated]
        self._progress: list[int] = []
        self._progress_since = len(self._lines)  # looked for only where it is asked about

    def is_raised(self, line: int) -> bool:
        """Python names an exception's class only when it prints a traceback. A wrap may put it a line earlier."""
        return any(map(_RAISED.search, self._lines[max(line - 1, 0) : line + 1]))

    def goes_on_after(self, line: int) -> bool:
        return len(self._progress_after(line)) >= _LONG

    def outlived(self, line: int) -> bool:
        progress = self._progress_after(line)
        is_handled = any(map(_HANDLED.search, self._lines[line : line + 3]))
        if self.is_raised(line):
            return (is_handled and len(progress) >= _SOME) or (len(progress) >= _LONG and self._ran_on(progress[-1]))
        if not is_handled and not _WARNS.search(self._lines[line]):
            return len(progress) >= _SOME
        if progress or _has_after(self._errors, line):
            return bool(progress) or not _has_after(self._related_errors, line)
        return self._ends_well(line + 1)

    def _ran_on(self, last_progress: int) -> bool:
        if _has_after(self._errors, last_progress):  # the other ranks may run on for a while, until they miss it
            return _has_after(self._own_errors, last_progress)
        return self._has_failed or self._ends_well(last_progress)

    def last_error(self) -> str | None:
        """The error that the log ends with, if it does; rather the first cause than what followed from it."""
        raised = [number for number in self._own_errors if _RAISED.search(self._lines[number])]
        for number in (*raised[-1:], *self._own_errors[-1:], *self._errors[-1:]):
            if not self.goes_on_after(number) and not self.outlived(number):
                return self._lines[number]
        return None

    def _ends_well(self, since: int) -> bool:
        return not self._has_failed and any(_SUCCESS.search(line.lower()) for line in self._lines[since:][-20:])

    def _progress_after(self, line: int) -> list[int]:
        if line < self._progress_since:
            last_seen = {  # ranks repeat each other
                text: number
                for number, text in enumerate(self._lines[line : self._progress_since], line)
                if _PROGRESS.search(text.lower()) and not text.startswith(_NOT_PROGRESS) and "Error" not in text
            }
            self._progress, self._progress_since = sorted(last_seen.values()) + self._progress, line
        return self._progress[bisect_right(self._progress, line) :]


def _has_after(lines: list[int], line: int) -> bool:
    return bool(lines) and lines[-1] > line
