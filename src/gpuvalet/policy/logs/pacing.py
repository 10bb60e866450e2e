"""How much time each sample stands for. A gap or a step of the clock stands for none."""

from __future__ import annotations

from collections.abc import Sequence
from operator import sub
from statistics import median_low

_JITTER_S = 10  # nvidia-smi can take this long on a busy machine
_NEIGHBOURS = 3


def longest_wait_s(usual_s: float) -> float:
    """Under twice the usual, so that a log of one sample an hour gains nothing when the clocks go forward."""
    return max(1.75 * usual_s, usual_s + _JITTER_S)


class Pace:
    def __init__(self) -> None:
        self._last: float | None = None
        self._recent: list[float] = []

    def spans(self, times: Sequence[float]) -> tuple[list[float], list[int]]:
        """The seconds for each sample, and the positions of those that do not follow on from the one before."""
        before = times[0] - 1e9 if self._last is None else self._last
        waits = list(map(sub, times, [before, *times]))
        known = [*self._recent, *waits[self._last is None :]]
        shift = len(known) - len(waits)
        self._last, self._recent = times[-1], known[-2 * _NEIGHBOURS :]
        usual = _usual(known[:: len(known) // 99 | 1]) or _usual(known)
        longest = longest_wait_s(usual)
        if min(waits) >= 0 and max(waits) <= longest:
            return waits, []
        breaks = []
        for at in [at for at, wait in enumerate(waits) if not 0 <= wait <= longest]:
            # The loop may have been started again at another pace, so the waits around this one judge it.
            around = known[max(at + shift - _NEIGHBOURS, 0) : at + shift + _NEIGHBOURS + 1]
            local = _usual(around) if min(around, default=0) != 0 else usual
            if not 0 <= waits[at] <= longest_wait_s(local):
                waits[at] = local or usual
                breaks.append(at)
        return waits, breaks


def _usual(waits: Sequence[float]) -> float:
    return median_low([wait for wait in waits if wait > 0] or [0.0])
