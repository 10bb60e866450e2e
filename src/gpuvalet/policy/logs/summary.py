"""The report on the samples of logs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gpuvalet.model.report import MOST_POINTS, Report
from gpuvalet.model.series import Series
from gpuvalet.model.units import plural
from gpuvalet.policy.logs.tally import HELD_MIB, Tally, Week, largest


class Summary:
    def __init__(self, hour_of: Callable[[float], int]) -> None:
        """`hour_of` gives a time's hour in the local week, from Monday 0:00."""
        self._week = Week(hour_of)
        self._tallies: dict[tuple[int, int], Tally] = {}

    def begin_file(self) -> None:
        for tally in self._tallies.values():
            tally.begin_file()

    def add(self, key: tuple[int, int], series: Series) -> None:
        if key not in self._tallies:
            self._tallies[key] = Tally(self._week)
        self._tallies[key].add(series)

    def report(self, title: str, skipped_lines: int, notes: Sequence[str]) -> Report:
        tallies = [tally for _, tally in sorted(self._tallies.items())]
        steps = [step for tally in tallies for step in tally.dated.steps.values()]
        since = min((step.first for step in steps), default=None)
        until = max((step.last + step.last_span_s for step in steps), default=None)
        if since is not None and until is not None:
            for tally in tallies:
                tally.dated.coarsen((until - since) / MOST_POINTS)
        gpus = tuple(tally.usage(is_dated=bool(steps)) for tally in tallies)
        notes = list(notes)
        if breaks := max((tally.breaks for tally in tallies), default=0):
            notes.append(f"The times break off {plural(breaks, 'time')}; a gap or a step of the clock adds no hours.")
        if steps and any(tally.counted.steps for tally in tallies):
            notes.append("Samples with no date count in the means and peaks, and are not in the curves.")
        if any(gpu.watched_hours is None for gpu in gpus):
            notes.append("Hours and energy are unknown where there are no times, or only one sample.")
        if any(gpu.held_hours is not None for gpu in gpus):
            notes.append(f"A GPU counts as held while it works or has over {HELD_MIB} MiB in use, and then idle at 0%.")
        notes.append("Logs name nobody, so there is nothing per person.")
        return Report(
            "logs",
            title,
            since,
            until,
            gpus,
            wastes=tuple(largest([waste for tally in tallies for waste in tally.wastes()])),
            by_hour=self._week.means(),
            skipped_lines=skipped_lines,
            notes=tuple(notes),
        )
