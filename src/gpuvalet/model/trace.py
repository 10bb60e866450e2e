from dataclasses import dataclass


@dataclass(frozen=True)
class TraceJob:
    """One row of a trace that `gpu simulate` replays."""

    submit_s: float
    user: str
    gpus: int
    mem_fraction: float  # 1 for whole GPUs
    duration_s: float
