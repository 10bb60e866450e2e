"""A GPU's curves, in steps that double in length whenever there are too many."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gpuvalet.model.report import MOST_POINTS, Point
from gpuvalet.policy.logs.pacing import longest_wait_s

QUARTER_S = 900  # every time zone's hours begin on one
SHORTEST_STEP_S = QUARTER_S / 2**16


@dataclass(slots=True)
class Step:
    first: float
    last: float
    last_span_s: float
    utilization_sum: float
    utilization_count: int
    power_sum: float
    power_count: int
    memory_mib: float | None
    temperature_c: float | None

    def absorb(self, other: Step) -> None:
        self.first = min(self.first, other.first)
        if other.last > self.last:
            self.last, self.last_span_s = other.last, other.last_span_s
        self.utilization_sum += other.utilization_sum
        self.utilization_count += other.utilization_count
        self.power_sum += other.power_sum
        self.power_count += other.power_count
        self.memory_mib = peak((self.memory_mib, other.memory_mib))
        self.temperature_c = peak((self.temperature_c, other.temperature_c))


class Curve:
    def __init__(self) -> None:
        self.step_s = SHORTEST_STEP_S
        self.steps: dict[float, Step] = {}

    def add(self, step: Step) -> None:
        if (there := self.steps.setdefault(step.first // self.step_s, step)) is not step:
            there.absorb(step)
        elif len(self.steps) > 2 * MOST_POINTS:
            self.coarsen(2 * self.step_s)

    def coarsen(self, at_least_s: float) -> None:
        if self.step_s < at_least_s:
            while self.step_s < at_least_s:
                self.step_s *= 2
            steps, self.steps = self.steps, {}
            for step in steps.values():
                self.add(step)

    def points(self, slack: bool) -> tuple[Point, ...]:
        """With `slack`, a point reaches to the next unless a gap lies between."""
        while len(self.steps) > MOST_POINTS:
            self.coarsen(2 * self.step_s)
        steps = [step for _, step in sorted(self.steps.items())]
        points = []
        for at, step in enumerate(steps):
            end = step.last + step.last_span_s
            if slack and at + 1 < len(steps) and steps[at + 1].first - step.last <= longest_wait_s(step.last_span_s):
                end = steps[at + 1].first
            points.append(
                Point(
                    step.first,
                    round(end - step.first, 3),
                    mean(step.utilization_sum, step.utilization_count),
                    None if step.memory_mib is None else round(step.memory_mib),
                    step.temperature_c,
                    mean(step.power_sum, step.power_count),
                )
            )
        return tuple(points)


def mean(total: float, count: float) -> float | None:
    return round(total / count, 4) if count else None


def known_sum(values: Sequence[float | None]) -> tuple[float, int]:
    """The sum of those that have a value, and their count."""
    try:
        return sum(values), len(values)  # type: ignore[arg-type]  # quicker than looking for a None
    except TypeError:
        return sum(filter(None, values)), len(values) - values.count(None)


def peak(values: Sequence[float | None]) -> float | None:
    try:
        return max(values)  # type: ignore[type-var]
    except TypeError:
        return max((value for value in set(values) if value is not None), default=None)
