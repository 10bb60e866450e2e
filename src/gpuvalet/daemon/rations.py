"""Bounds on what one user of a shared daemon may take, where it costs too little time for that to be the bound."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from gpuvalet.model.errors import Failure

IDS_A_DAY = 200_000
MOST_FOLLOWED = 500_000


class Rations:
    def __init__(self) -> None:
        self._ids: Counter[int] = Counter()
        self._day_ends = 0.0
        self._followed: Counter[int] = Counter()
        self.stored_bytes: dict[int, int] = {}  # these two are kept by requests/room.py
        self.being_counted: set[int] = set()

    def take_ids(self, uid: int, count: int) -> None:
        """Ids never come back, and everybody has to type them."""
        if time.monotonic() >= self._day_ends:
            self._ids, self._day_ends = Counter(), time.monotonic() + 86400
        if self._ids[uid] + count > IDS_A_DAY:
            raise Failure(f"you may take {IDS_A_DAY:,} job ids a day for work that runs elsewhere.", "Try tomorrow.")
        self._ids[uid] += count

    @contextmanager
    def following(self, uid: int, jobs: int) -> Iterator[None]:
        """Each command that waits has its own list of them in the daemon's memory."""
        if self._followed[uid] + jobs > MOST_FOLLOWED:
            raise Failure(f"your commands may wait for {MOST_FOLLOWED:,} jobs in all.", "End some of those that wait.")
        self._followed[uid] += jobs
        try:
            yield
        finally:
            self._followed[uid] -= jobs
