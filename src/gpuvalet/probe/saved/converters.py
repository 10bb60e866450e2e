"""Turn whole columns of cells into numbers. A log repeats its cells, so each is worked out once."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from gpuvalet.probe.saved.dates import Dates
from gpuvalet.probe.saved.readings import Quantity, cause_in, is_absent, measure

_MOST_REMEMBERED = 85_000  # every MiB of an 80 GB card
_MOST_WORTH_REMEMBERING = 2000  # beyond this, looking a number up takes longer than reading it
_MINUTE_S = 61  # with a leap second
_SECONDS = re.compile(r"(?<=\d:\d\d:)\d\d(?:\.\d{1,3})?(?!\d|[.,]\d)")
_NO_VALUE = re.compile(r"\[\D+\]|#[A-Z/0]+[!?]")  # the driver's errors, and a spreadsheet's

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


class Readings(Converter[float]):
    def __init__(self, quantity: Quantity, unit: str, decimal_mark: str | None) -> None:
        """`unit` is for the cells that have none."""
        super().__init__(self._reading)
        self._quantity, self._unit, self._mark = quantity, unit, decimal_mark
        self._own_unit = next((each for each in ("%", "MiB", "W") if each.lower() in quantity.units), "C")
        self._is_unscaled = quantity.units.get(unit, 1) == 1

    def column(self, cells: Sequence[str]) -> list[float | None]:
        if len(self) > _MOST_WORTH_REMEMBERING and (values := self._plain(cells)):
            self.refused = set()
            return values
        return super().column(cells)

    def _plain(self, cells: Sequence[str]) -> list[float | None]:
        """The values, if all are written as nvidia-smi does."""
        text = "\n".join(cells).replace(self._own_unit, "")
        allowed = b"0123456789 \n." if self._mark == "." and self._own_unit == "W" else b"0123456789 \n"
        if not self._is_unscaled or text.encode().translate(None, allowed):
            return []
        try:
            values = list(map(float, text.split("\n")))
        except ValueError:
            return []
        return list(values) if max(values) <= self._quantity.highest else []

    def _reading(self, cell: str) -> float | None:
        if values := self._plain([cell]):
            return values[0]
        cell = cell.strip()
        if self._own_unit == "MiB" and self._is_unscaled and self._mark is None:
            cell = re.sub(r"[.,](?=000(?: ?MiB)?$)", "", cell)  # nvidia-smi counts them whole
        value = measure(f"{cell} {self._unit}" if cell[-1:].isdigit() else cell, self._quantity, self._mark)
        if value is None and not (is_absent(cell) or cause_in(cell) or _NO_VALUE.fullmatch(cell)):
            raise ValueError(cell)
        return value


def _second(cell: str) -> float | None:
    return second if 0 <= (second := float(cell)) < _MINUTE_S else None


class Stamps:
    """The times of a column. Its minutes and its seconds repeat, though the cells do not."""

    def __init__(self, dates: Dates) -> None:
        self._dates = dates
        self._whole = Converter(dates.read)
        self._minutes = Converter(self._minute)
        self._seconds = Converter(_second)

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
        if end == len(first) and set(map(len, cells)) == {end}:
            with suppress(TypeError, ValueError):
                known, read = self._minutes, [float(cell[start:]) for cell in cells]
                if min(read) >= 0 and max(read) < _MINUTE_S and sum(read) >= 0:  # a NaN fails the last
                    pairs = zip(cells, read, strict=True)
                    return [known[cell[:start]] + second for cell, second in pairs]  # type: ignore[operator]
        if "" in cells:  # the further GPUs of a loop
            dated = iter(self.column(list(filter(None, cells))))
            return [next(dated) if cell else None for cell in cells]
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
