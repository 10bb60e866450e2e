"""Samples of one GPU that follow each other in a log, kept by column so that millions of them add up quickly."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

READINGS = ("utilization_pct", "memory_used_mib", "temperature_c", "power_w")


@dataclass(frozen=True)
class Series:
    index: int
    uuid: str | None
    name: str | None
    memory_total_mib: int | None
    times: Sequence[float] | None
    is_dated: bool  # if not, `times` tell only how far apart the samples are
    utilization_pct: Sequence[float | None]
    memory_used_mib: Sequence[float | None]
    temperature_c: Sequence[float | None]
    power_w: Sequence[float | None]

    def __len__(self) -> int:
        return len(self.utilization_pct)

    def only(self, wanted: Sequence[bool]) -> Series:
        if all(wanted):
            return self
        return replace(
            self,
            times=None if self.times is None else list(compress(self.times, wanted)),
            utilization_pct=list(compress(self.utilization_pct, wanted)),
            memory_used_mib=list(compress(self.memory_used_mib, wanted)),
            temperature_c=list(compress(self.temperature_c, wanted)),
            power_w=list(compress(self.power_w, wanted)),
        )
