from typing import NamedTuple


class ProcessId(NamedTuple):
    """Names one process for ever, which a PID alone does not."""

    pid: int
    start_ticks: int
    boot_id: str
