"""A grant is advice to CUDA, and a program can overrule it. Which jobs have?"""

from collections.abc import Iterator, Mapping

from gpuvalet.model.job import ADOPTED, Job
from gpuvalet.model.snapshot import Gpu, Process, Snapshot
from gpuvalet.policy.occupancy import holders


def is_outside_grant(job: Job, card: Gpu, process: Process) -> bool:
    device = next((part for part in card.instances or () if part.mig == process.mig), None if card.instances else card)
    if device is None:  # the driver does not say in which instance
        return all(grant.index != card.index for grant in job.grants)
    return not any(grant.is_on(device) for grant in job.grants)


def trespassers(snapshot: Snapshot, running: Mapping[int, Job]) -> Iterator[tuple[Job, Gpu, Process]]:
    """An adopted job was never told where to go."""
    for card in snapshot.gpus:
        for process in holders(card):
            job = running.get(process.job or 0)
            if job and job.kind != ADOPTED and is_outside_grant(job, card, process):
                yield job, card, process
