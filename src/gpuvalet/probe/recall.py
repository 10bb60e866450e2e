"""For a monitor: who a process is seldom changes, and reading that again is most of a sample's cost."""

from __future__ import annotations

from collections.abc import Callable, Collection

from gpuvalet.probe import host, procfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuvalet.probe.driver import Reading

_LONGEST_S = 30.0


class Recall:
    """Never for a decision: a new title, owner or grandparent shows only after a while."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, float, Reading]] = {}  # identity, until when, description

    def keep_only(self, pids: Collection[int]) -> None:
        self._known = {pid: known for pid, known in self._known.copy().items() if pid in pids}

    def describe(self, pid: int, into: Reading, anew: Callable[[int, Reading], None]) -> None:
        stat, now = procfs.stat(pid), host.uptime_s()
        if stat is None:
            return anew(pid, into)
        known_as, until, description = self._known.get(pid, (None, 0.0, {}))
        if known_as == _identity(stat) and now < until:
            return into.update(description, age_s=_age_s(stat, now), ram_bytes=stat.ram_bytes)
        anew(pid, into)
        return self.remember(stat, into)

    def remember(self, stat: procfs.Stat | None, description: Reading) -> None:
        if stat and "lineage" in description:
            now = host.uptime_s()  # the young change most, so nothing is trusted for longer than it has lived
            self._known[stat.pid] = _identity(stat), now + min(_age_s(stat, now), _LONGEST_S), description.copy()


def _identity(stat: procfs.Stat) -> object:
    return stat.start_ticks, stat.name, stat.parent


def _age_s(stat: procfs.Stat, now: float) -> float:
    return now - stat.start_ticks / procfs.TICKS_PER_S
