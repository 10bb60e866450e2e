from dataclasses import dataclass

from gpuvalet.model.overview import Overview
from gpuvalet.model.reason import Reason
from gpuvalet.model.snapshot import Snapshot
from gpuvalet.policy.privacy import USERS


@dataclass(frozen=True)
class View:
    """One look at the machine and the daemon, with the rights of whoever runs the server."""

    snapshot: Snapshot
    overview: Overview
    daemon_is_up: bool = False
    privacy: str = USERS  # as it applies to a stranger; whatever shows a view has to honour it

    @classmethod
    def blind(cls, cause: str) -> "View":
        return cls(Snapshot(failure=Reason("no_sample", cause)), Overview(problem=cause))
