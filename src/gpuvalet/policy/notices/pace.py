"""How often something may be said: a few times at once, and then at intervals."""

from dataclasses import dataclass


@dataclass
class Pace:
    burst: int
    interval_s: float
    _rested_at: float = float("-inf")  # when the whole burst is available again

    def allows(self, now: float) -> bool:
        """A yes is counted."""
        if self._rested_at - now > (self.burst - 1) * self.interval_s:
            return False
        self._rested_at = max(self._rested_at, now) + self.interval_s
        return True
