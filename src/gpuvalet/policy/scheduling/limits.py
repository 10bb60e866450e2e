"""What each person may ask for."""

from collections.abc import Collection

from gpuvalet.model.config import Config, Limits
from gpuvalet.model.job import PRIORITIES, Request
from gpuvalet.model.reason import Reason
from gpuvalet.model.units import format_exact_duration, plural

MAX_QUEUED = 100_000  # a user, unless configured


def limits_for(config: Config, user: str, groups: Collection[str]) -> Limits:
    """Key by key: the user's own, else the most generous of their groups', else the default, else the tier's."""
    tiers = [
        [config.limits[name] for name in names if name in config.limits]
        for names in ([user], [f"@{group}" for group in groups], ["default"])
    ]
    tiers.append([Limits(time_s=config.tiers.batch_most_s)])
    chosen = {}
    for key in ("gpus", "time_s", "queued", "priority"):
        for tier in tiers:
            if values := [value for limits in tier if (value := getattr(limits, key)) is not None]:
                chosen[key] = max(values, key=PRIORITIES.index) if key == "priority" else max(values)
                break
    return Limits(**chosen)


def is_admin(config: Config, user: str, groups: Collection[str]) -> bool:
    return any(name in config.admins for name in (user, *(f"@{group}" for group in groups)))


def longer_advice(config: Config) -> str | None:
    """Where work goes that needs more time than it may have here."""
    slurm = "`gpu submit --on slurm` sends longer work to the cluster." if config.slurm else None
    return " ".join(filter(None, (config.tiers.longer, slurm))) or None


def over_limit(request: Request, limits: Limits, queued_after: int, longer: str | None = None) -> Reason | None:
    """Why a request is not taken. `queued_after` counts the user's queued jobs with the new ones.

    `longer` is the advice for one that asks for too much time.
    """
    if limits.gpus is not None and request.gpus > limits.gpus:
        return _limit(f"you may hold {plural(limits.gpus, 'GPU')} at once, and asked for {request.gpus}.")
    if limits.time_s is not None and request.time_s and request.time_s > limits.time_s:
        return _limit(
            f"you may hold GPUs for {format_exact_duration(limits.time_s)} at a time, "
            f"and asked for {format_exact_duration(request.time_s)}.",
            longer,
        )
    if limits.priority and PRIORITIES.index(request.priority) > PRIORITIES.index(limits.priority):
        return _limit(f"the highest priority that you may use is {limits.priority}.")
    most = MAX_QUEUED if limits.queued is None else limits.queued
    if queued_after > most:
        text = f"you may have {plural(most, 'job')} queued, and this would make {queued_after}; none was added."
        return Reason("limit", text, "Wait for some to start, or cancel some.")
    return None


def _limit(text: str, advice: str | None = None) -> Reason:
    return Reason("limit", text, advice or "Ask for less, or ask an admin to raise the limit.")
