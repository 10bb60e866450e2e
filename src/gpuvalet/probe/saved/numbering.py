"""Number the GPUs in a log whose rows do not say which they are."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from gpuvalet.model.errors import BadInput
from gpuvalet.model.units import plural
from gpuvalet.probe.saved.grouping import ADD_INDEX, MAX_GUESSED_GPUS, anonymous_samples
from gpuvalet.probe.saved.remarks import Remarks
from gpuvalet.probe.saved.rows import Row

ROWS_COMPARED = 400


class Rounds:
    """The GPUs come in turn. A header or a pause begins a round, so a lost line spoils no other."""

    def __init__(
        self,
        rows: Sequence[Row],
        headers: Sequence[int],
        times: Sequence[float] | None,
        readings: Sequence[Sequence[float | None]],
        remarks: Remarks,
    ) -> None:
        self._next, self._last, self._pause_s = 0, 0.0, float("inf")
        try:
            groups, sign = anonymous_samples(rows, headers) if len(rows) > 1 else ([list(rows)], "the one row")
            self.size = max(map(len, groups))
        except BadInput:
            groups, sign, self.size = [], "", 0
            if times is not None:
                self.size, self._pause_s = _size_by_pauses(times)
                sign = "the times"
        if times is None and sign in ("", "the count of rows"):
            self.size, sign = size_by_likeness(readings), "how its readings repeat"
        if not self.size:
            raise BadInput("nothing says whether its rows are different GPUs or samples over time.", ADD_INDEX)
        if times is not None and len(groups) > 1:
            at = {row.line: time for row, time in zip(rows, times, strict=True)}
            self._pause_s = 0.75 * min(abs(at[two[0].line] - at[one[-1].line]) for one, two in pairwise(groups))
            self._pause_s = self._pause_s if sign == "the times" else float("inf")
            self._next = self.size - len(groups[0])
        remarks.note(f"No column says which GPU a row is; going by {sign}, the log has {plural(self.size, 'GPU')}.")
        self._is_new = True

    def number(self, lines: Sequence[int], headers: Sequence[int], times: Sequence[float] | None) -> list[int]:
        if self.size == 1:
            return [0] * len(lines)
        starts = {bisect_left(lines, line) for line in headers}
        if times:
            before = [times[0] if self._is_new else self._last, *times]
            pause_s, self._last, self._is_new = self._pause_s, times[-1], False
            starts.update(at for at, time in enumerate(times) if abs(time - before[at]) > pause_s)
        numbers: list[int] = []
        for end in sorted(starts):
            numbers += range(self._next, self._next + end - len(numbers))
            self._next = 0
        rest = len(lines) - len(numbers)
        numbers += range(self._next, self._next + rest)
        self._next = (self._next + rest) % self.size
        return [number % self.size for number in numbers]


class Loop:
    """`echo "$(date), $(nvidia-smi ...)"`: the undated lines after a dated one are the further GPUs."""

    def __init__(self) -> None:
        self.size = 0
        self._next: int | None = None
        self._time = 0.0

    def number(
        self, lines: Sequence[int], stamps: Sequence[str], times: Sequence[float], tears: Sequence[int]
    ) -> tuple[list[int | None], list[float]]:
        """Each row's GPU and time. After a tear, and beyond the usual count, a row has no GPU."""
        torn = {bisect_left(lines, line) for line in tears}
        numbers: list[int | None] = []
        filled = []
        number, time = self._next, self._time
        for at, stamp in enumerate(stamps):
            if stamp:
                number, time = 0, times[at]
            elif at in torn:
                number = None
            numbers.append(number)
            filled.append(time)
            if number is not None:
                number += 1
        self._next, self._time = None if len(lines) in torn else number, time
        counts = Counter(numbers)
        least = min(counts[0], max(2, counts[0] // 100))
        self.size = max(self.size, sum(count >= least for each, count in counts.items() if each is not None))
        if self.size not in counts:
            return numbers, filled
        return [None if number is None or number >= self.size else number for number in numbers], filled


def _size_by_pauses(times: Sequence[float]) -> tuple[int, float]:
    """Where lost lines leave samples of several sizes: the size of nearly all, and the pause between them."""
    waits = [abs(later - earlier) for earlier, later in pairwise(times)]
    pause_s = min(0.5, sorted(waits)[len(waits) * 19 // 20] / 2)
    sizes = [end - start for start, end in pairwise(at for at, wait in enumerate(waits) if wait > pause_s)]
    size, count = (Counter(sizes).most_common(1) or [(0, 0)])[0]
    return size if size <= MAX_GUESSED_GPUS and count >= max(0.75 * len(sizes), 3) else 0, pause_s


def size_by_likeness(readings: Sequence[Sequence[float | None]]) -> int:
    """The distance at which rows are most alike, since a GPU changes less than GPUs differ; 0 if none stands out."""
    columns = [[value or 0 for value in column] for column in readings]
    count = len(columns[0]) if columns else 0
    columns = [column for column in columns if min(column) < max(column)]
    if not columns:
        return 0

    def unlikeness(distance: int) -> float:
        changes = (sum(abs(one - two) for one, two in zip(each, each[distance:], strict=False)) for each in columns)
        spreads = (max(each) - min(each) for each in columns)
        return sum(change / spread for change, spread in zip(changes, spreads, strict=True)) / (count - distance)

    scores = {distance: unlikeness(distance) for distance in range(1, min(MAX_GUESSED_GPUS, count // 3) + 1)}
    if len(scores) < 2:
        return 0
    best = min(scores.values())
    size = next(distance for distance, score in scores.items() if score <= 1.25 * best)
    others = [score for distance, score in scores.items() if distance % size]
    if size > 1:
        return size if scores[size] < 0.6 * min(others) else 0
    return 1 if scores[1] < 0.8 * max(scores.values()) else 0
