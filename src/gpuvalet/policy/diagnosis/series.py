"""The shapes of readings over time. A fault lasts; a checkpoint, an evaluation or a warm-up is a part of the time."""

from itertools import pairwise
from statistics import fmean

from gpuvalet.model.units import format_duration
from gpuvalet.policy.diagnosis.case import Series

_LEAST_SAMPLES = 3
_DIP_PCT, _PEAK_PCT = 15, 50
_LEAST_STEPS, _MANY_STEPS = 3, 8


def mean(series: Series) -> float:
    return fmean(value for _, value in series)


def span(series: Series) -> str:
    return format_duration(round(series[-1][0] - series[0][0]) or 1)


def thirds(series: Series) -> list[float]:
    """The mean of each third of the time; nothing when there are too few samples to judge by."""
    if len(series) < _LEAST_SAMPLES or series[-1][0] <= series[0][0]:
        return []
    parts: list[Series] = [[], [], []]
    for time, value in series:
        parts[min(int(3 * (time - series[0][0]) / (series[-1][0] - series[0][0])), 2)].append((time, value))
    return [mean(part) for part in parts if part]


def stays_within(series: Series, least: float, most: float) -> bool:
    means = thirds(series)
    return bool(means) and all(least <= each <= most for each in means)


def dips(series: Series) -> int:
    """How often it falls from a peak to next to nothing."""
    levels = [value >= _PEAK_PCT for _, value in series if not _DIP_PCT < value < _PEAK_PCT]
    return sum(before and not after for before, after in pairwise(levels))


def steady_growth(series: Series, least: int) -> float | None:
    """Units a second, if it grows by at least `least` and shows no sign of levelling off."""
    if len(series) <= _LEAST_STEPS or (grown := series[-1][1] - series[0][1]) < least:
        return None
    (began, first), (ended, last) = series[0], series[-1]
    peak, steps, worst_fall = first, [began], 0
    for time, value in series:
        steps += [time] if value > peak else []
        peak, worst_fall = max(peak, value), max(worst_fall, peak - value)
    if len(steps) <= _LEAST_STEPS or worst_fall > grown / 2:
        return None
    longest_pause_s = max(later - earlier for earlier, later in pairwise(steps))
    at_half = next(value for time, value in reversed(series) if time <= (began + ended) / 2)
    has_stopped = ended - steps[-1] > 1.5 * longest_pause_s
    is_one_burst = longest_pause_s > (ended - began) / 2
    # An allocator that meets ever larger batches grows too, but at odd times. A leak's few steps keep time.
    gaps_s = [later - earlier for earlier, later in pairwise(steps[1:])]
    is_by_chance = len(steps) <= _MANY_STEPS and max(gaps_s) > 1.5 * min(gaps_s) + (ended - began) / len(series)
    # A leak may be stepped, as once an epoch, so its halves need not be equal. A warm-up's second is far smaller.
    if has_stopped or is_one_burst or is_by_chance or last - at_half < (at_half - first) / 2:
        return None
    return grown / (ended - began)
