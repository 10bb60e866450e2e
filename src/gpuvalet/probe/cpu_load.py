import time
from collections.abc import Collection

from gpuvalet.probe import procfs

WINDOW_S = 0.1


def cpu_percent(pids: Collection[int]) -> dict[int, float]:
    """How much of a core each process uses, watched for a moment."""
    before = [(stat, time.monotonic()) for pid in pids if (stat := procfs.stat(pid))]
    if before:
        time.sleep(WINDOW_S)
    return {
        then.pid: round(100 * (now.cpu_s - then.cpu_s) / (time.monotonic() - moment), 1)
        for then, moment in before
        if (now := procfs.stat(then.pid)) and now.start_ticks == then.start_ticks
    }
