"""All that the rules know."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from gpuvalet.model.finding import Finding
from gpuvalet.model.frame import Card, Frame, Use
from gpuvalet.model.job import Job
from gpuvalet.model.run_facts import Effort, Surroundings
from gpuvalet.model.snapshot import Gpu, Process, Snapshot
from gpuvalet.policy.holdings import key_of
from gpuvalet.policy.occupancy import holders

START_UP_S = 60.0  # imports, compilation and the first allocations look like faults
RECENT_S = 180.0  # of history, for what a run is doing now

Series = list[tuple[float, int]]  # (time, value)


@dataclass(frozen=True)
class Run:
    lead: Process  # what it is known by; on no GPU if it has no context
    places: Sequence[tuple[Gpu, Process]] = ()  # cards, not MIG instances
    job: Job | None = None
    effort: Effort | None = None
    surroundings: Mapping[int, Surroundings] = field(default_factory=dict)  # by PID

    @property
    def title(self) -> str:
        return title_of(self.lead)

    @cached_property
    def keys(self) -> frozenset[tuple[int, int]]:
        return frozenset(key_of(process) for _, process in self.places)

    @property
    def cards(self) -> list[Gpu]:
        return list({gpu.index: gpu for gpu, _ in self.places}.values())

    def finding(self, code: str, evidence: str, advice: str, gpu: Gpu | None = None, pid: int | None = None) -> Finding:
        here = next((process.pid for card, process in self.places if card is gpu), self.lead.pid)
        return Finding(
            code, evidence, advice, gpu.index if gpu else None, pid or here, self.job.id if self.job else None
        )


@dataclass(frozen=True)
class Case:
    snapshot: Snapshot  # the last one, attributed
    frames: Sequence[Frame]  # oldest first
    runs: Sequence[Run]  # those asked about
    is_whole_machine: bool = True
    is_window_given: bool = False  # --for

    @property
    def cards(self) -> list[Gpu]:
        asked = {gpu.index for run in self.runs for gpu in run.cards}
        return [gpu for gpu in self.snapshot.gpus if self.is_whole_machine or gpu.index in asked]

    def is_starting(self, run: Run) -> bool:
        ages = [process.age_s or 0 for _, process in run.places] or [run.lead.age_s or 0]
        return not self.is_window_given and max(ages) < START_UP_S

    def history(self, gpu: Gpu, span_s: float = RECENT_S) -> Iterator[tuple[float, Card]]:
        since = self.frames[-1].time - span_s if self.frames and not self.is_window_given else 0
        for frame in self.frames:
            if frame.time >= since:
                yield from ((frame.time, card) for card in frame.cards if card.number == gpu.index)

    def load(self, run: Run, gpu: Gpu) -> Series:
        """The run's own utilisation of a card, in the samples that tell it."""
        found = ((time, _load_of(run.keys, card)) for time, card in self.history(gpu))
        return [(time, load) for time, load in found if load is not None]


def frame_of(snapshot: Snapshot) -> Frame:
    def card(gpu: Gpu) -> Card:
        uses = tuple(Use(*key_of(process), process.memory_mib, process.utilization_pct) for process in holders(gpu))
        return Card(gpu.index, gpu.utilization_pct, gpu.temperature_c, gpu.throttle, uses)

    return Frame(snapshot.time or 0, tuple(card(gpu) for gpu in snapshot.gpus if not gpu.failure))


def title_of(process: Process) -> str:
    is_kernel = process.notebook and (process.command or "").startswith("ipykernel")
    name = process.notebook if is_kernel else (process.command or "").partition(" ")[0]
    return f"PID {process.pid} ({name[-40:]})" if name else f"PID {process.pid}"


def _load_of(keys: frozenset[tuple[int, int]], card: Card) -> int | None:
    own = [use.utilization_pct for use in card.uses if use[:2] in keys]
    if not own:
        return None
    if len(own) == len(card.uses) or card.utilization_pct == 0:
        return card.utilization_pct
    return None if None in own else min(sum(filter(None, own)), 100)
