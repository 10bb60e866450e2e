"""Watch for idle processes, and take their memory back."""

from collections.abc import Callable

from gpuvalet.daemon.accounts import Accounts
from gpuvalet.daemon.events import Events
from gpuvalet.daemon.ledger import Ledger
from gpuvalet.daemon.notifier import Notifier
from gpuvalet.daemon.observer import Observer
from gpuvalet.model.config import Config
from gpuvalet.model.snapshot import Snapshot


class Reclaimer:
    def __init__(
        self,
        ledger: Ledger,
        observer: Observer,
        notifier: Notifier,
        accounts: Accounts,
        events: Events,
        clock: Callable[[], float],
    ) -> None:
        self.is_busy = False

    def step(self, config: Config, snapshot: Snapshot | None) -> None:
        """Once a turn. `snapshot` is None unless a new one has just come."""

    def idle_times(self) -> tuple[tuple[int, int, float], ...]:
        return ()
