"""A service's way aside and back, one step at a time.

Each state has one order for the manager, and every order can be repeated. So a daemon that finds a state on record
with no order under way just gives it again: that is all the recovery there is.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpuvalet.model.event import Event
from gpuvalet.model.job import Grant
from gpuvalet.model.service import (
    ASIDE,
    DOZING,
    FAILED,
    KILL,
    SLEEP,
    START,
    STARTING,
    STOP,
    STOPPED,
    STOPPING,
    TRANSITIONS,
    UP,
    Report,
    Sighting,
    Standing,
)
from gpuvalet.model.units import format_exact_duration, format_memory, plural
from gpuvalet.policy.holdings import UNTRACED, Holding, keys_of

SETTLE_S = 5.0  # for memory to follow a process that has ended
SLEEP_S = 10.0  # for memory to fall after `sleep`
KILL_S = 15.0
FIRST_MEMORY_S = 10.0  # with no `ready`, for a service that has started to show on its GPU
LOADING_S = 120.0  # with no `ready`, for it to take what it had
MIN_UP_S = 600.0
_MANAGERS_TURN_S = 2.0  # a manager that is still at it is about to kill by itself
_FIRST_RETRY_S, _LAST_RETRY_S = 2.0, 300.0
_FIRST_REST_S = 600.0  # after a stop that did not work; it doubles
_LOADED = 0.9
_ASLEEP_MIB, _ASLEEP_SHARE = 2048, 0.1  # the larger may stay on a card


@dataclass(frozen=True)
class Progress:
    """The order that was given in the present state."""

    verb: str
    age_s: float
    report: Report | None = None
    done_for_s: float = 0.0


@dataclass(frozen=True)
class Step:
    standing: Standing
    event: Event | None = None
    order: str | None = None
    kills: bool = False  # its own GPU processes get SIGKILL


def advance(
    standing: Standing, held: Sequence[Holding], progress: Progress | None, running: Collection[int], now: float
) -> Step:
    """`held` comes from a sample that began after the report, if there is one."""
    if standing.state in (DOZING, STOPPING, STARTING):
        if progress is None:
            return Step(standing, order={DOZING: SLEEP, STOPPING: STOP, STARTING: START}[standing.state])
        go_on = {DOZING: _dozing, STOPPING: _stopping, STARTING: _starting}[standing.state]
        return go_on(standing, held, progress, now)
    return _aside(standing, held, running, now) if standing.state == ASIDE else _resting(standing, held, now)


def sighted(standing: Standing, sighting: Sighting, now: float) -> Step:
    """Take in what its manager says."""
    has_risen = sighting.is_up and standing.sighting.is_up is False
    standing = replace(standing, sighting=sighting)
    if standing.state == UP and sighting.is_up is False:
        return Step(_moved(standing, STOPPED, now, loading_until=0.0, problem=None))
    if (standing.state == STOPPED and sighting.is_up) or (standing.state == FAILED and has_risen):
        return Step(_up(standing, now))
    if standing.state == ASIDE and standing.jobs and has_risen:
        return _stop_again(standing, now)
    return Step(standing)


# What a plan or a person asks for


def step_aside(standing: Standing, held: Sequence[Holding], job_id: int, now: float) -> Step:
    sleeps = bool(standing.service.sleep) and standing.state == UP
    after = _leaving(standing, held, DOZING if sleeps else STOPPING, now, asleep=sleeps or standing.asleep)
    return Step(after, _event(after, "sleep" if sleeps else "stop", f"to make room for job {job_id}", job=job_id))


def come_back(standing: Standing, now: float) -> Step:
    after = _moved(standing, STARTING, now, due=None)
    tries = f"try {standing.failures + 1} of {standing.service.retries + 1}" if standing.failures else None
    return Step(after, _event(after, "wake" if standing.asleep else "start", tries or "no job needs its room"))


def stop_by_hand(standing: Standing, held: Sequence[Holding], until: float | None, actor: int, now: float) -> Step:
    reason = "asked for" + (f", for {format_exact_duration(round(until - now))}" if until else "")
    changes: dict[str, Any] = {"stays_down": True, "due": until, "problem": None, "is_owed": False}
    if standing.state in (STOPPED, STOPPING):
        after = replace(replace(standing, **changes), stays_down=standing.state == STOPPING)
    else:
        after = _leaving(standing, held, STOPPING, now, **changes)
    return Step(after, _event(after, "stop", reason, actor=actor))


def start_by_hand(standing: Standing, places: Sequence[Grant], actor: int, now: float) -> Step:
    """`places` serve for one that has not yet been seen on a GPU."""
    after = replace(standing, stays_down=False, is_owed=True, due=None, failures=0, problem=None)
    if standing.state in (STOPPED, FAILED):
        after = _moved(after, ASIDE, now, down_since=None, needs=standing.needs or tuple(places))
    return Step(after, _event(after, "request", "asked to start", actor=actor))


# The states


def _resting(standing: Standing, held: Sequence[Holding], now: float) -> Step:
    if standing.state == STOPPED:
        if standing.due is None or now < standing.due:
            return Step(standing)
        return Step(_moved(standing, ASIDE, now, due=None, is_owed=True, down_since=None))
    if standing.loading_until and (now >= standing.loading_until or _has_loaded(standing, held)):
        standing = replace(standing, loading_until=0.0, needs=())
    if 0 < standing.spared_until <= now:
        standing = replace(standing, spared_until=0.0, problem=standing.problem if standing.state == FAILED else None)
    return Step(replace(standing, needs=_peaks(standing, held), processes=keys_of(held)))


def _dozing(standing: Standing, held: Sequence[Holding], progress: Progress, now: float) -> Step:
    if progress.report is None:
        return Step(standing)
    error = progress.report.error
    if not error and _is_asleep(standing, held):
        after = _moved(standing, ASIDE, now, vain_stops=0)
        return Step(after, _event(after, "aside", outcome=f"asleep, with {format_memory(_used_mib(held))}"))
    if not error and progress.done_for_s < min(SLEEP_S, standing.service.stop_timeout_s):
        return Step(standing)
    after = _moved(standing, STOPPING, now)
    return Step(after, _event(after, "stop", error or f"it still holds {format_memory(_used_mib(held))} after sleep"))


def _stopping(standing: Standing, held: Sequence[Holding], progress: Progress, now: float) -> Step:
    service, report = standing.service, progress.report
    has_own = any(holding.own for holding in held)
    if progress.verb == KILL:
        # After a kill, a `running` command that only reads a file may never say that it is down.
        is_down = report is not None and (report.sighting.is_up is False or not service.target)
        if is_down and not has_own and (not held or progress.done_for_s >= SETTLE_S):
            return _down(standing, held, "killed", now)
        if progress.age_s < KILL_S:
            return Step(standing, kills=True)
        return _stays(standing, (report and report.error) or "it outlived SIGKILL", now)
    is_late = progress.age_s >= service.stop_timeout_s + (0 if report else _MANAGERS_TURN_S)
    if report and report.sighting.is_up is False and not has_own:
        is_untouched = set(keys_of(held)) >= set(standing.processes)
        if not held or (is_late if is_untouched else progress.done_for_s >= SETTLE_S):
            return _down(standing, held, "stopped", now)
        return Step(standing)
    if report and report.sighting.is_up is not False and report.sighting.obstacle:
        return _stays(standing, report.sighting.obstacle, now)
    if not is_late:
        return Step(standing)
    overdue = f"it did not stop within {format_exact_duration(service.stop_timeout_s)}"
    if service.is_unnamed:
        return _stays(standing, f"{overdue}, and with no pidfile or match nothing is killed", now)
    return Step(standing, _event(standing, "kill", overdue), KILL, kills=True)


def _aside(standing: Standing, held: Sequence[Holding], running: Collection[int], now: float) -> Step:
    most_s = standing.service.max_down_s
    if most_s and standing.jobs and standing.down_since is not None and now >= standing.down_since + most_s:
        standing = replace(standing, is_owed=True)
    jobs = tuple(job_id for job_id in standing.jobs if job_id in running)
    if jobs != standing.jobs:
        standing = replace(standing, jobs=jobs, since=now)
    is_back = not _is_asleep(standing, held) if standing.asleep else any(holding.own for holding in held)
    if jobs and is_back and not standing.problem:
        return _stop_again(replace(standing, processes=keys_of(held)), now)
    return Step(standing)


def _starting(standing: Standing, held: Sequence[Holding], progress: Progress, now: float) -> Step:
    service, report = standing.service, progress.report
    if report is None:
        return Step(standing)
    if error := report.error or (None if standing.sighting.is_up else "it ended right after its start"):
        failures = standing.failures + 1
        if failures > service.retries:
            after = _moved(standing, FAILED, now, failures=failures, problem=error, is_owed=False)
            return Step(after, _event(after, "failed", error, outcome=f"gave up after {plural(failures, 'start')}"))
        pause_s = min(_FIRST_RETRY_S * 2 ** min(failures - 1, 20), _LAST_RETRY_S)
        after = _moved(standing, ASIDE, now, failures=failures, problem=error, due=now + pause_s)
        return Step(after, _event(after, "retry", error, outcome=f"next try in {format_exact_duration(pause_s)}"))
    if not service.ready and standing.needs and not _used_mib(held) and progress.done_for_s < FIRST_MEMORY_S:
        return Step(standing)
    after = _up(standing, now)
    if not service.ready and not _has_loaded(standing, held):
        after = replace(after, needs=standing.needs, loading_until=now + LOADING_S)
    if standing.is_owed and service.max_down_s and now - (standing.down_since or now) >= service.max_down_s:
        min_up_s = min(service.max_down_s, MIN_UP_S) if service.min_up_s is None else service.min_up_s
        after = replace(after, spared_until=max(after.spared_until, now + min_up_s))
    away = standing.down_since and f" after {format_exact_duration(max(round(now - standing.down_since), 0))}"
    return Step(after, _event(after, "up", outcome=f"{'ready' if service.ready else 'running'}{away or ''}"))


# Transitions


def _moved(standing: Standing, state: str, now: float, **changes: Any) -> Standing:
    if state not in TRANSITIONS[standing.state]:
        raise ValueError(f"service {standing.name} cannot go from {standing.state} to {state}")
    return replace(standing, state=state, since=now, **changes)


def _up(standing: Standing, now: float) -> Standing:
    is_spared = standing.spared_until > now
    kept: dict[str, Any] = {"strangers": standing.strangers, "vain_stops": standing.vain_stops}
    kept |= {"spared_until": standing.spared_until, "problem": standing.problem} if is_spared else {}
    return Standing(standing.service, _moved(standing, UP, now).state, now, standing.sighting, **kept)


def _leaving(standing: Standing, held: Sequence[Holding], state: str, now: float, **changes: Any) -> Standing:
    down_since = now if standing.down_since is None else standing.down_since
    changes |= {"needs": _peaks(standing, held), "processes": keys_of(held), "loading_until": 0.0, "problem": None}
    return _moved(standing, state, now, down_since=down_since, failures=0, **changes)


def _stop_again(standing: Standing, now: float) -> Step:
    after = _moved(standing, STOPPING, now)
    return Step(after, _event(after, "stop", f"it came back while job {standing.jobs[0]} runs", job=standing.jobs[0]))


def _down(standing: Standing, left: Sequence[Holding], how: str, now: float) -> Step:
    """What is `left` was not its own after all, or is memory that the driver has not given back."""
    needs = tuple(
        replace(
            need, memory_mib=max((need.memory_mib or 0) - _presumed_mib(left, need), standing.service.memory_mib or 0)
        )
        for need in standing.needs
    )
    # Memory with no process cannot be known again, so only time keeps that trial from being repeated.
    is_vain = UNTRACED in keys_of(left) and UNTRACED in standing.processes
    after = _moved(
        standing,
        STOPPED if standing.stays_down else ASIDE,
        now,
        sighting=Sighting(is_up=False),
        needs=needs,
        processes=(),
        strangers=tuple(sorted({*standing.strangers[-100:], *keys_of(left)} - {UNTRACED})),
        asleep=False,
        stays_down=False,
        **_rest(standing, now) if is_vain and not standing.stays_down else {"vain_stops": 0},
    )
    rest = f"; {format_memory(_used_mib(left))} is still in use, by something else" if left else ""
    return Step(after, _event(after, "down", outcome=how + rest))


def _stays(standing: Standing, why: str, now: float) -> Step:
    """It goes back by way of a start, which restores whatever the attempt has undone."""
    rest = {"vain_stops": standing.vain_stops} if standing.stays_down else _rest(standing, now)
    problem = f"it could not be stopped: {why}"
    after = _moved(standing, ASIDE, now, is_owed=True, stays_down=False, due=None, problem=problem, **rest)
    return Step(after, _event(after, "stuck", why, outcome="left running"))


def _rest(standing: Standing, now: float) -> dict[str, Any]:
    return {
        "vain_stops": standing.vain_stops + 1,
        "spared_until": now + _FIRST_REST_S * 2 ** min(standing.vain_stops, 6),
    }


def _event(standing: Standing, action: str, reason: str | None = None, **details: Any) -> Event:
    return Event(f"service_{action}", reason, target=f"service {standing.name}", **details)


# Memory


def _used_mib(held: Sequence[Holding]) -> int:
    return sum(holding.used_mib for holding in held)


def _presumed_mib(held: Sequence[Holding], need: Grant) -> int:
    return sum(each.memory_mib or 0 for holding in held if need.is_on(holding.device) for each in holding.presumed)


def _peaks(standing: Standing, held: Sequence[Holding]) -> tuple[Grant, ...]:
    needs = [need for need in standing.needs if not any(need.is_on(holding.device) for holding in held)]
    for holding in held:
        # What is only presumed to be its own leaves no peak behind.
        before = [
            need.memory_mib or 0 for need in standing.needs if need.is_on(holding.device) and not holding.presumed
        ]
        needs.append(Grant.of(holding.device, max(holding.used_mib, standing.service.memory_mib or 0, *before)))
    return tuple(sorted(needs, key=lambda need: (need.index, need.mig or 0)))


def _has_loaded(standing: Standing, held: Sequence[Holding]) -> bool:
    return _used_mib(held) >= _LOADED * sum(need.memory_mib or 0 for need in standing.needs)


def _is_asleep(standing: Standing, held: Sequence[Holding]) -> bool:
    def is_small(holding: Holding) -> bool:
        had_mib = next((need.memory_mib or 0 for need in standing.needs if need.is_on(holding.device)), 0)
        most_mib = max(_ASLEEP_MIB, _ASLEEP_SHARE * (holding.device.memory_total_mib or 0))
        return holding.used_mib <= min(had_mib / 2, most_mib)

    return all(map(is_small, held))
