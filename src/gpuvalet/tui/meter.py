"""The load of the host and of its GPU processes, from one look to the next."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from gpuvalet.model.snapshot import Snapshot
from gpuvalet.probe import host, procfs
from gpuvalet.tui.look import HostLoad


class Meter:
    def __init__(self) -> None:
        self._ticks: tuple[int, int] | None = None  # all, and those at rest
        self._cpu_s: dict[tuple[int, int], float] = {}
        self._at = 0.0

    def host(self) -> HostLoad:
        cpu_pct = load = None
        with suppress(OSError, ValueError, IndexError), open("/proc/stat") as file:
            counts = list(map(int, file.readline().split()[1:9]))  # a guest's time is in the user's too
            before, self._ticks = self._ticks, (sum(counts), counts[3] + counts[4])
            if before and (passed := self._ticks[0] - before[0]) > 0:
                cpu_pct = min(max(100 - 100 * (self._ticks[1] - before[1]) / passed, 0), 100)
            load = os.getloadavg()[0]
        memory = host.memory_mib()
        return HostLoad(cpu_pct, memory[0] - memory[1], memory[0], load) if memory else HostLoad(cpu_pct, load=load)

    def processes(self, snapshot: Snapshot) -> dict[int, float]:
        keys = {process.lineage[0] for gpu in snapshot.gpus for process in gpu.processes or () if process.lineage}
        before, then, self._at = self._cpu_s, self._at, time.monotonic()
        self._cpu_s = {key: stat.cpu_s for key in keys if (stat := procfs.stat(key[0])) and stat.start_ticks == key[1]}
        passed_s = self._at - then
        return {key[0]: 100 * (used_s - before[key]) / passed_s for key, used_s in self._cpu_s.items() if key in before}
