from collections.abc import Sequence

from gpuvalet.client.connection import ask
from gpuvalet.client.slurm import split
from gpuvalet.settings.home import Home


def hold_or_release(home: Home, verb: str, targets: Sequence[str]) -> int:
    """Returns how many jobs that changed."""
    away, here = split(home, targets)
    changed = ask(home, {"op": verb, "targets": here})["changed"] if here else 0
    return int(changed + (away.hold(verb) if away else 0))
