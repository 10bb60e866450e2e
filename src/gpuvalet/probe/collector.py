"""The inside of the sampler's child: read everything in threads, and answer by the deadline with what there is."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import combinations

from gpuvalet.model.errors import Failure
from gpuvalet.probe.processes import Describer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuvalet.probe.activity import Activity
    from gpuvalet.probe.driver import Driver, Reading

NOT_ANSWERING = "the driver does not answer"
DESCRIBE_S = 0.2  # left for /proc after a GPU has used up the whole deadline
_STALL_S = 0.1
_ACTIVITY_S = 1.0
_IDENTITY = ("index", "uuid", "name", "memory_total_mib")


class Collector:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._threads: dict[Hashable, threading.Thread] = {}
        self._gpus: dict[int, Reading] = {}
        self._late: set[int] = set()
        self._version: str | None = None
        self._distances: dict[tuple[int, int], int | None] = {}
        self._pids_being_read: set[int] = set()
        self._activity: Activity | None = None

    def collect(self, deadline: float, extras: Collection[str]) -> Reading:
        opened: Reading = {}
        _wait([self._start("count", self._count, opened)], deadline)
        if "count" not in opened:
            return opened or {"timeout": True}
        gpus = self._read_gpus(opened["count"], deadline, extras)
        deadline = max(deadline, time.monotonic() + DESCRIBE_S)
        topology = self._start("topology", self._read_distances, gpus) if "topology" in extras else None
        described = self._describe({process["pid"] for gpu in gpus for process in gpu.get("processes", ())}, deadline)
        if "activity" in extras and described:
            used: dict[int, Reading] = {}
            # Whatever is late stays unknown. Like a slow GPU, it must not hold up the sample.
            thread = self._start("activity", self._read_activity, gpus, described, used)
            _wait([thread], min(deadline, time.monotonic() + _ACTIVITY_S))
            described = {pid: {**found, **used.get(pid, {})} for pid, found in described.items()}
        _wait([topology], deadline)
        distances = {pair: hops for pair, hops in self._distances.copy().items() if hops is not None}
        return {"gpus": gpus, "driver": self._version, "described": described, "distances": distances}

    def _start(self, key: Hashable, work: Callable[..., None], *arguments: object) -> threading.Thread | None:
        """Run `work` in a thread; None while the last one for `key` is still stuck."""
        if key in self._threads and self._threads[key].is_alive():
            return None
        thread = self._threads[key] = threading.Thread(target=work, args=arguments, daemon=True)
        thread.start()
        return thread

    def _count(self, into: Reading) -> None:
        try:
            into["count"] = self._driver.count()
        except Failure as failure:
            into["failure"] = failure.cause, failure.advice

    def _read_version(self) -> None:
        self._version = self._driver.version()

    def _read_gpus(self, count: int, deadline: float, extras: Collection[str]) -> list[Reading]:
        version = None if self._version else self._start("version", self._read_version)
        readings: list[Reading] = [{"index": index, "unknown": {}} for index in range(count)]
        late = self._late.copy()
        threads = [self._start(index, self._read_gpu, readings[index], extras, deadline) for index in range(count)]
        # A GPU that was too slow last time gets only a moment, or it would hold up every sample.
        _wait([threads[index] for index in late if index < count], time.monotonic() + _STALL_S)
        _wait([version, *(thread for index, thread in enumerate(threads) if index not in late)], deadline)
        gpus = []
        for index, thread in enumerate(threads):
            if thread is None:
                reading = {key: self._gpus[index][key] for key in _IDENTITY if key in self._gpus[index]}
            else:
                self._gpus[index] = readings[index]
                reading = {**readings[index], "unknown": readings[index]["unknown"].copy()}
            if not reading.pop("complete", False):
                reading["failure"] = NOT_ANSWERING
            gpus.append(reading)
        return gpus

    def _read_gpu(self, into: Reading, extras: Collection[str], deadline: float) -> None:
        try:
            self._driver.read_gpu(into["index"], into, extras)
        except Exception as error:  # whatever one GPU does, the others still show
            into["failure"] = f"cannot be read: {error!r}"
        (self._late.add if time.monotonic() > deadline else self._late.discard)(into["index"])
        into["complete"] = True

    def _read_distances(self, gpus: list[Reading]) -> None:
        for pair in combinations([gpu["index"] for gpu in gpus if "failure" not in gpu], 2):
            if pair not in self._distances:
                self._distances[pair] = self._driver.distance(*pair)

    def _read_activity(self, gpus: list[Reading], described: dict[int, Reading], into: dict[int, Reading]) -> None:
        from gpuvalet.probe.activity import Activity

        self._activity = self._activity or Activity()
        into.update(self._activity.measure(gpus, described))

    def _describe(self, pids: set[int], deadline: float) -> dict[int, Reading]:
        describer = Describer()
        pending = deque(sorted(pids - self._pids_being_read))
        described: dict[int, Reading] = {pid: {} for pid in pending}

        def work() -> None:
            while True:
                try:
                    pid = pending.popleft()
                except IndexError:
                    return
                self._pids_being_read.add(pid)
                try:
                    describer.describe(pid, described[pid])
                finally:
                    self._pids_being_read.discard(pid)

        # One thread is quickest. Another takes over the rest whenever a read blocks.
        threads: list[threading.Thread] = []
        while pending and time.monotonic() < deadline:
            threads.append(threading.Thread(target=work, daemon=True))
            threads[-1].start()
            threads[-1].join(_STALL_S)
        _wait(threads, deadline)
        return {pid: description.copy() for pid, description in described.items()}


def _wait(threads: Iterable[threading.Thread | None], deadline: float) -> None:
    for thread in threads:
        if thread:
            thread.join(max(deadline - time.monotonic(), 0))
