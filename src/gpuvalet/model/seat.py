"""A wrapped notebook kernel's place on a GPU."""

from dataclasses import dataclass

from gpuvalet.model.job import Grant
from gpuvalet.model.process_id import ProcessId

OPEN = "open"  # it has nothing on its GPU, and its share keeps nobody out
HELD = "held"  # it has imported a framework, and its share is kept for a moment
ACTIVE = "active"


@dataclass(frozen=True)
class Seat:
    process: ProcessId
    uid: int
    user: str
    since: float  # in this state, on the boot clock
    grant: Grant | None = None  # None: it runs on the CPU
    state: str = OPEN
    visible: tuple[str, ...] | None = None  # the GPUs that its Jupyter server is limited to
    notebook: str = ""  # a digest of its path, by which its successor is known

    @property
    def key(self) -> tuple[int, int]:
        return self.process.pid, self.process.start_ticks

    @property
    def share_mib(self) -> int:
        return (self.grant and self.grant.memory_mib) or 0
