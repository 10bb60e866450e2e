"""Cut a log of any size down to its start, its end, and the passages between that may tell of an error."""

from __future__ import annotations

import os
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain

from gpuvalet.model.errors import BadInput
from gpuvalet.model.text import cut
from gpuvalet.probe.text_file import decode, encoding_of

_KIB = 1024
_CHUNK = 256 * _KIB  # stays in the processor's cache from one search to the next
_BEFORE, _AFTER = 1 * _KIB, 3 * _KIB
# Each costs a pass over the whole log, so they are few. The start and the end are kept whatever they say.
_CUES = ("of memory", "Error")
_PASSAGES_A_CUE = 24
_MESSAGE_CHARS = 700
_HEAD, _TAIL = 256 * _KIB, 1024 * _KIB
_BRIEF_HEAD, _BRIEF_TAIL, _BRIEF_BYTES = 8 * _KIB, 16 * _KIB, 512 * _KIB


def read_log(source: str | int) -> str:
    """A path, `-` for standard input, or a descriptor, which is closed."""
    import gzip

    name = "standard input" if source == "-" else cut(str(source), 200, keep_end=True) or "''"
    try:
        with ExitStack() as stack:
            raw = stack.enter_context(open(0 if source == "-" else source, "rb", closefd=source != "-"))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                return _skim_text(_chunks(stack.enter_context(gzip.GzipFile(fileobj=raw)).read), is_job=False)
            return _skim_text(_chunks(raw.read), is_job=isinstance(source, int))
    except BadInput as error:
        raise BadInput(f"{name}: {error.cause}", "Give what the run printed, as text or gzip.") from None
    except (gzip.BadGzipFile, zlib.error, EOFError):
        advice = "`zcat FILE | gpu why --log -` reads what is left."
        raise BadInput(f"{name}: the gzip data is damaged or cut off.", advice) from None
    except OSError as error:
        advice = "Give a file with what the run printed, or - for a pipe."
        raise BadInput(f"{name}: {(error.strerror or 'cannot be read').lower()}.", advice) from None


def read_end(fd: int, since: int = 0) -> str:
    """In a few milliseconds, however long the file is. It leaves out what came before the offset `since`."""
    size = os.fstat(fd).st_size
    since = since if since <= size else 0  # it was started over
    start = max(size - _BRIEF_BYTES, since)
    head = os.pread(fd, min(_BRIEF_HEAD, start - since), since)
    data = head + b"\n" * bool(head) + os.pread(fd, size - start, start)
    pieces = (data[at : at + _BRIEF_HEAD] for at in range(0, len(data), _BRIEF_HEAD))
    return _skim(pieces, "utf-8", _BRIEF_HEAD, _BRIEF_TAIL, most=2)


def _chunks(read: Callable[[int], bytes]) -> Iterator[bytes]:
    return iter(lambda: read(_CHUNK), b"")


def _skim_text(chunks: Iterator[bytes], *, is_job: bool) -> str:
    first = next(chunks, b"")
    encoding = "utf-8" if is_job else encoding_of(first[: 4 * _KIB])  # a job may print anything
    return _skim(chain([first], chunks), encoding, _HEAD, _TAIL, _PASSAGES_A_CUE)


def _skim(chunks: Iterator[bytes], encoding: str, head_bytes: int, tail_bytes: int, most: int) -> str:
    """All chunks but the last are `head_bytes` long."""
    head = next(chunks, b"")
    tail: deque[bytes] = deque()
    passages: dict[bytes, deque[tuple[int, bytes]]] = {cue.encode(encoding): deque(maxlen=most) for cue in _CUES}
    before, offset = head, 0
    for chunk in chunks:
        tail.append(chunk)
        if len(tail) <= tail_bytes // head_bytes + 1:
            continue
        passed = tail.popleft()
        around = b"".join((before[-_BEFORE:], passed, tail[0][:_AFTER]))
        for cue, found in passages.items():
            if 0 <= (at := around.find(cue, _BEFORE)) < _BEFORE + len(passed):
                at -= at % 4  # on a character of UTF-16 and UTF-32
                found.append((offset + at, around[at - _BEFORE : at + _AFTER]))
        head += b"" if offset else passed[:_AFTER]
        before, offset = passed, offset + len(passed)
    if not offset:
        return decode(head + b"".join(tail), encoding)
    between = [passage for _, passage in sorted(chain(*passages.values()))]
    # With a little of what precedes it, the end holds the whole of a message that begins just before it.
    end = decode(before[-_BEFORE:] + b"".join(tail), encoding)
    return "\n".join([*(_whole_lines(decode(part, encoding)) for part in (head, *between)), end])


def _whole_lines(text: str) -> str:
    """Half a message would be judged on half of its numbers."""
    end = text.rfind("\n", -_MESSAGE_CHARS)
    return text if end < 0 else text[:end]
