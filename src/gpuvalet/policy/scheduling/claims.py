"""A claim that is made inside a job."""

from gpuvalet.model.job import Grant, Job, Request


def within(job: Job, wanted: Request, *, whole: bool) -> tuple[Grant, ...] | None:
    """The job's own grants, if they are enough: a script that claims must not wait twice when it is submitted."""
    grants = job.grants
    if wanted.gpu_ids:
        is_placed = wanted.gpu_ids == tuple(str(grant.index) for grant in grants[: len(wanted.gpu_ids)])
    else:
        is_placed = len(grants) >= wanted.gpus
    taken = grants[: len(wanted.gpu_ids) or wanted.gpus]
    return taken if is_placed and taken and all(_has_room(grant, wanted, whole) for grant in taken) else None


def _has_room(grant: Grant, wanted: Request, whole: bool) -> bool:
    if grant.memory_mib is None:
        return True
    if wanted.memory_pct:
        return grant.total_mib is not None and grant.memory_mib >= grant.total_mib * wanted.memory_pct // 100
    return not whole and grant.memory_mib >= (wanted.memory_mib or 0)
