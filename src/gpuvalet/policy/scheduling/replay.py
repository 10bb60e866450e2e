"""A trace of jobs on a machine of like, empty GPUs, scheduled by the real planner with default settings."""

import math
from collections.abc import Iterator, Sequence

from gpuvalet.model.config import Config
from gpuvalet.model.job import Job, Request
from gpuvalet.model.snapshot import Gpu, Snapshot
from gpuvalet.model.trace import TraceJob
from gpuvalet.policy.scheduling.forecast import play
from gpuvalet.policy.scheduling.queue import Queue
from gpuvalet.policy.scheduling.state import State

_MEMORY_MIB = 720_720_000  # so large and so divisible that a fraction loses next to nothing by rounding
_INSTANT_S = 1e-9  # a time limit of 0 would read as none


def replay(trace: Sequence[TraceJob], gpus: int) -> Iterator[Job]:
    """Yield the jobs in the order in which they start; a job's id is its row, from 0."""
    cards = tuple(
        Gpu(index, memory_total_mib=_MEMORY_MIB, memory_used_mib=0, memory_free_mib=_MEMORY_MIB, processes=())
        for index in range(gpus)
    )
    arrivals = sorted((_job(row, entry) for row, entry in enumerate(trace)), key=lambda job: job.submitted)
    return play(Snapshot(cards), State(), Config(), 0.0, Queue(), arrivals)


def _job(row: int, entry: TraceJob) -> Job:
    share_mib = max(math.floor(entry.mem_fraction * _MEMORY_MIB), 1) if entry.mem_fraction < 1 else None
    request = Request(gpus=entry.gpus, memory_mib=share_mib, time_s=entry.duration_s or _INSTANT_S)
    return Job(row, row, entry.user, 0, "", request, submitted=entry.submit_s, ready=entry.submit_s)
