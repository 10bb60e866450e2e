"""Jobs that were sent to Slurm. They have ids from this machine's queue, so every command takes them alike."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from gpuvalet.client.slurm.following import Away
    from gpuvalet.settings.home import Home


def split(home: Home, targets: Sequence[str], *, every: bool = False) -> tuple[Away | None, list[str]]:
    """The Slurm jobs among the targets, or `every` one, and the targets that remain for the daemon.

    Somebody who has never sent any pays for one look at a folder.
    """
    if not os.path.isdir(home.sent):
        return None, list(targets)
    from gpuvalet.client.slurm.following import Away
    from gpuvalet.client.slurm.sent import Sent

    sent = Sent(home)
    ids, rest = sent.split(targets)
    ids = list(sent.jobs) if every else ids
    return Away(sent, ids) if ids else None, rest
