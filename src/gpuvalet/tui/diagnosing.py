"""Current findings, by the rules of `gpu why`. Cards are judged at every look. Runs cost far more and reading them can
block, so they are judged now and then, in a child."""

from __future__ import annotations

import math
import os
import select
import signal
import time
from collections import deque
from collections.abc import Sequence
from functools import cached_property

from gpuvalet.client.watching import Watcher
from gpuvalet.client.why_running import orphan_findings
from gpuvalet.model.finding import Finding
from gpuvalet.model.frame import Frame
from gpuvalet.model.overview import Overview
from gpuvalet.model.snapshot import Gpu, Snapshot
from gpuvalet.policy.diagnosis import hardware, rules
from gpuvalet.policy.diagnosis.case import Case, Run, Series, frame_of
from gpuvalet.probe.effort import EffortMeter
from gpuvalet.settings.home import Home
from gpuvalet.tui import wire

_FRAMES, _LEAST_FRAMES, _CARD_FRAMES = 12, 4, 5
_LOOKS, _STEP_S = 3, 0.75
_SHARE_OF_A_CORE, _LEAST_PAUSE_S, _MOST_PAUSE_S = 0.0015, 15.0, 120.0
_OF_THE_CARDS = ("hot", "throttled", "gpu_unknown")


class Diagnosis:
    def __init__(self) -> None:
        self.at: float | None = None
        self._frames: deque[Frame] = deque(maxlen=_FRAMES)
        self._of_runs: list[Finding] = []
        self._child: tuple[int, wire.Inbox] | None = None
        self._due = 0.0

    def hurry(self) -> None:
        self._due = 0.0

    def advance(self, home: Home, snapshot: Snapshot, overview: Overview) -> list[Finding]:
        if snapshot.failure:
            return []
        self._frames.append(frame_of(snapshot))
        self._collect()
        if self._child is None and time.monotonic() >= self._due and len(self._frames) >= _LEAST_FRAMES:
            try:
                self._fork(home, snapshot, overview)
            except OSError:  # out of processes or descriptors
                self._due = time.monotonic() + _LEAST_PAUSE_S
        case = Case(snapshot, list(self._frames)[-_CARD_FRAMES:], ())
        standing = [each for each in self._of_runs if each.pid is None or os.path.exists(f"/proc/{each.pid}")]
        return [*hardware.unreadable(case), *hardware.throttled(case), *hardware.hot(case), *standing]

    def close(self) -> None:
        if self._child:
            os.kill(self._child[0], signal.SIGKILL)  # not yet reaped, so the PID is still its own

    def _fork(self, home: Home, snapshot: Snapshot, overview: Overview) -> None:
        self._due = math.inf  # until it has answered, unless it is hurried meanwhile
        answers, theirs = os.pipe()
        try:
            pid = os.fork()
            if pid == 0:
                try:
                    os.close(answers)
                    os.dup2(2, 1)  # or the screen would not notice the reader's end
                    wire.send(theirs, _Judge(home, None, None).findings(snapshot, overview, list(self._frames)))
                finally:
                    os._exit(0)
            self._child = pid, wire.Inbox(os.dup(answers))
        finally:
            os.close(answers)
            os.close(theirs)

    def _collect(self) -> None:
        if self._child is None:
            return
        pid, inbox = self._child
        try:
            while select.select([inbox.fd], [], [], 0)[0]:
                for findings in inbox.take():
                    self._of_runs, self.at = findings, time.time()
        except EOFError:
            os.close(inbox.fd)
            usage, self._child = os.wait4(pid, 0)[2], None
            pause_s = (usage.ru_utime + usage.ru_stime) / _SHARE_OF_A_CORE
            if self._due:
                self._due = time.monotonic() + min(max(pause_s, _LEAST_PAUSE_S), _MOST_PAUSE_S)


class _CrowdedCase(Case):
    """Each run is held against each of its neighbours, so on a crowded card the same load is asked for often."""

    @cached_property
    def _loads(self) -> dict[object, Series]:
        return {}

    def load(self, run: Run, gpu: Gpu) -> Series:
        key = run.keys, gpu.index
        if key not in self._loads:
            self._loads[key] = super().load(run, gpu)
        return self._loads[key]


class _Judge(Watcher):
    """It goes by the samples that the screen has had, and takes none of its own."""

    def findings(self, snapshot: Snapshot, overview: Overview, frames: Sequence[Frame]) -> list[Finding]:
        self._overview, meter = overview, EffortMeter()
        groups = self._groups(snapshot)
        for number in range(_LOOKS if groups else 0):
            time.sleep(_STEP_S if number else 0)
            meter.look({root for group in groups for root in group.roots})
        case = _CrowdedCase(snapshot, frames, [run for group in groups if (run := self._run_of(group, meter))])
        return [
            each
            for each in (*rules.diagnose(case), *orphan_findings(self._home, case, []))
            if each.code not in _OF_THE_CARDS
        ]
