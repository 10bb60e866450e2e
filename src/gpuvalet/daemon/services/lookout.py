"""Ask the managers whether their services run: when a decision needs it, or the GPUs suggest a change."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass

from gpuvalet.daemon.events import Events
from gpuvalet.daemon.services.errands import Errand, Errands
from gpuvalet.model.service import ASIDE, LOOK, STARTING, Sighting, Standing

_CURRENT_S = 3.0
_LEAST_S, _ASIDE_S, _RESTING_S = 1.0, 5.0, 300.0  # between looks


@dataclass
class _Look:
    errand: Errand | None = None
    at: float = -math.inf
    is_wanted: bool = False
    seen: Hashable = None  # its processes, when it was last looked at
    latest: Hashable = None


class Lookout:
    def __init__(self, errands: Errands, events: Events) -> None:
        self._errands, self._events = errands, events
        self._looks: dict[str, _Look] = {}
        self._round: set[str] | None = None  # those that it still waits for
        self._round_ended_at = -math.inf
        self.rounds = 0

    @property
    def is_current(self) -> bool:
        return time.monotonic() < self._round_ended_at + _CURRENT_S

    def look_at_all(self, names: Collection[str]) -> None:
        """`rounds` grows once all have answered."""
        if self._round is None:
            self._round = set(names)
            for name in names:
                self._looks.setdefault(name, _Look()).is_wanted = True
            self._events.wake_in(0)

    def note(self, name: str, processes: Hashable) -> None:
        self._looks.setdefault(name, _Look()).latest = processes

    def forget(self, name: str) -> None:
        """A look that is under way would tell of a time that is past."""
        if (look := self._looks.pop(name, None)) and look.errand:
            look.errand.cancel()

    def step(self, standings: Collection[Standing]) -> Iterator[tuple[str, Sighting]]:
        """`standings` are those with no order under way."""
        now, waiting = time.monotonic(), set()
        for standing in standings:
            look = self._looks.setdefault(standing.name, _Look())
            if look.errand and (report := look.errand.report):
                look.errand, look.at, look.is_wanted = None, now, False
                yield standing.name, report.sighting
            elif look.errand is None:
                is_stale = look.seen != look.latest or standing.state == STARTING
                due_at = look.at + (_LEAST_S if is_stale else _ASIDE_S if standing.state == ASIDE else _RESTING_S)
                if look.is_wanted or now >= due_at:
                    look.errand, look.seen = self._errands.send(LOOK, standing.service), look.latest
                else:
                    self._events.wake_in(due_at - now)
            if look.is_wanted:
                waiting.add(standing.name)
        if self._round is not None and not self._round & waiting:
            self._round, self._round_ended_at, self.rounds = None, now, self.rounds + 1
            self._events.wake_in(0)
