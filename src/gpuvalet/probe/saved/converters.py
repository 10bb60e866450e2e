"""Turn whole columns of cells into numbers. A log repeats its cells, so each is worked out once."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from gpuvalet.probe.saved.dates import Dates
from gpuvalet.probe.saved.readings import Quantity, cause_in, is_absent, measure

_MOST_REMEMBERED = 85_000  # every MiB of an 80 GB card
_SECONDS = re.compile(r"(?<=\d:\d\d:)\d\d(?:\.\d{1,3})?(?!\d|[.,]\d)")
_PLAIN = re.compile(r" ?(\d{1,9}(\.\d\d)?)(?: ?(%|MiB|W))?", re.ASCII)

Value = TypeVar("Value")


class Converter(dict[str, "Value | None"], Generic[Value]):
    """A cell for which `convert` raises ValueError gives None, and is noted in `refused`."""

    def __init__(self, convert: Callable[[str], Value | None]) -> None:
        self._convert = convert
        self.refused: set[str] = set()

    def __missing__(self, cell: str) -> Value | None:
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        try:
            value = self._convert(cell)
        except ValueError:
            self.refused.add(cell)
            return None
        if len(cell) <= 100:
            self[cell] = value
        return value

    def column(self, cells: Sequence[str]) -> list[Value | None]:
        self.refused = set()
        return list(map(self.__getitem__, cells))


def readings(quantity: Quantity, unit: str, decimal_mark: str | None) -> Converter[float]:
    """`unit` is for the cells that have none."""

    def convert(cell: str) -> float | None:
        plain = _PLAIN.fullmatch(cell)
        if plain and (not (named := (plain[3] or unit).lower()) or quantity.units.get(named) == 1):
            value: float | None = float(plain[1])
            if value is not None and value <= quantity.highest:
                return value
        cell = cell.strip()
        value = measure(f"{cell} {unit}" if cell[-1:].isdigit() else cell, quantity, decimal_mark)
        if value is None and not (is_absent(cell) or cause_in(cell) or re.fullmatch(r"\[\D+\]|#\D+[!?]", cell)):
            raise ValueError(cell)
        return value

    return Converter(convert)


class Stamps:
    """The times of a column. Its minutes and its seconds repeat, though the cells do not."""

    def __init__(self, dates: Dates) -> None:
        self._dates = dates
        self._whole = Converter(dates.read)
        self._minutes = Converter(self._minute)
        self._seconds = Converter(float)

    def column(self, cells: Sequence[str]) -> list[float | None]:
        first = next(filter(None, cells), "")
        if re.search(r"(?<![-/\d])\d\d?[-/]\d\d?[-/]", first):
            self._dates.learn_order(set(cells))
        for memory in (self._whole, self._minutes):
            memory.clear()
        if first.strip().replace(".", "", 1).isdigit() and (moments := self._epochs(cells, first)):
            return moments
        if not (match := _SECONDS.search(first)):
            return self._whole.column(cells)
        start, end = match.span()
        minutes = self._minutes.column([f"{cell[:start]}\n{cell[end:]}" for cell in cells])
        seconds = self._seconds.column([cell[start:end] or "0" for cell in cells])
        return [
            self._whole[cell] if minute is None or second is None else minute + second
            for cell, minute, second in zip(cells, minutes, seconds, strict=True)
        ]

    def _minute(self, cell: str) -> float | None:
        before, _, after = cell.partition("\n")
        match = _SECONDS.match(f"{before}00{after}", len(before))
        return self._dates.read(match.string) if match and match[0] == "00" else None

    def _epochs(self, cells: Sequence[str], first: str) -> list[float | None]:
        try:
            moments = [float(cell or first) for cell in cells]
        except ValueError:
            return []
        is_seconds = all(self._dates.read(str(each)) == each for each in (min(moments), max(moments), sum(moments[:1])))
        return list(moments) if is_seconds and sum(moments) >= 0 else []  # a NaN fails the comparison
