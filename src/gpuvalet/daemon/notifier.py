"""Tell people what happened."""

from collections.abc import Callable

from gpuvalet.daemon.accounts import Accounts
from gpuvalet.daemon.events import Events
from gpuvalet.daemon.ledger import Ledger
from gpuvalet.model.config import Config
from gpuvalet.model.notice import Notice
from gpuvalet.model.snapshot import Snapshot
from gpuvalet.runtime import terminals
from gpuvalet.settings.home import Home


class Notifier:
    def __init__(self, home: Home, ledger: Ledger, accounts: Accounts, events: Events, clock: Callable[[], float]):
        self.is_busy = False

    def send(self, notice: Notice) -> None:
        if notice.uid is not None:
            terminals.tell(notice.uid, notice.text)

    def step(self, config: Config, snapshot: Snapshot | None) -> None:
        """Once a turn. `snapshot` is None unless a new one has just come."""

    def take_unread(self, uid: int) -> tuple[str, ...]:
        return ()
