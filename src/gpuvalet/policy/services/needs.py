"""The memory that a service needs, and how what it holds now compares."""

from collections.abc import Sequence

from gpuvalet.model.job import Grant
from gpuvalet.model.service import Standing
from gpuvalet.policy.services.holdings import Holding

_LOADED = 0.9
_ASLEEP_MIB, _ASLEEP_SHARE = 2048, 0.1  # the larger may stay on a card


def used_mib(held: Sequence[Holding]) -> int:
    return sum(holding.used_mib for holding in held)


def presumed_mib(held: Sequence[Holding], need: Grant) -> int:
    return sum(each.memory_mib or 0 for holding in held if need.is_on(holding.device) for each in holding.presumed)


def peaks(standing: Standing, held: Sequence[Holding]) -> tuple[Grant, ...]:
    needs = [need for need in standing.needs if not any(need.is_on(holding.device) for holding in held)]
    for holding in held:
        # What is only presumed to be its own leaves no peak behind, unless it is asleep or has yet to load.
        remembers = not holding.presumed or standing.is_returning or standing.loading_until
        before = [need.memory_mib or 0 for need in standing.needs if need.is_on(holding.device) and remembers]
        needs.append(Grant.of(holding.device, max(holding.used_mib, standing.service.memory_mib or 0, *before)))
    return tuple(sorted(needs, key=lambda need: (need.index, need.mig or 0)))


def has_loaded(standing: Standing, held: Sequence[Holding]) -> bool:
    return used_mib(held) >= _LOADED * sum(need.memory_mib or 0 for need in standing.needs)


def is_asleep(standing: Standing, held: Sequence[Holding]) -> bool:
    def is_small(holding: Holding) -> bool:
        had_mib = next((need.memory_mib or 0 for need in standing.needs if need.is_on(holding.device)), 0)
        most_mib = max(_ASLEEP_MIB, _ASLEEP_SHARE * (holding.device.memory_total_mib or 0))
        return holding.used_mib <= min(had_mib / 2, most_mib)

    return all(map(is_small, held))
