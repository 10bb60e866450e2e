"""What the history is made of: how each GPU stood, and whose it was, for a stretch of time."""

from typing import NamedTuple


class Work(NamedTuple):
    """A process, a job's grant with no process yet, or memory that nobody accounts for."""

    key: str  # tells it from all other work, ever
    user: str | None = None  # None for a service
    service: str | None = None
    job: int | None = None
    submitted: float | None = None  # of the job, whose number starts again with a new state.db
    pid: int | None = None
    command: str | None = None
    container: str | None = None
    notebook: str | None = None


class Share(NamedTuple):
    work: Work
    part: float  # of the card
    is_working: bool | None
    memory_mib: int | None = None
    owner_mib: int | None = None  # all that its user or service has on the card
    utilization_pct: int | None = None


class Reading(NamedTuple):
    uuid: str
    number: int
    name: str | None
    memory_total_mib: int | None
    utilization_pct: int | None
    memory_used_mib: int | None
    temperature_c: int | None
    power_w: float | None
    is_working: bool | None
    shares: tuple[Share, ...] | None  # None when the driver does not say who is there


class Stretch(NamedTuple):
    time: int  # on the wall clock, which only says where it belongs
    ms: int  # from a clock that never steps
    is_sample: bool = False  # else it goes on from the last one, with other jobs
    readings: tuple[Reading, ...] = ()
    down: tuple[str, ...] = ()  # services
    stepped_aside: tuple[str, ...] = ()  # as it began
