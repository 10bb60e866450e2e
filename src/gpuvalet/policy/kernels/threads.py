"""How many threads go with a share of a GPU?"""

import math

from gpuvalet.model.snapshot import Snapshot

_LEAST = 2


def threads_for(share_mib: int, snapshot: Snapshot) -> int:
    """The same part of the cores as the share is of all GPU memory."""
    cores, total_mib = snapshot.cpus or 1, sum(device.memory_total_mib or 0 for device in snapshot.devices)
    return min(max(math.ceil(cores * share_mib / total_mib) if total_mib else 0, _LEAST), cores)
