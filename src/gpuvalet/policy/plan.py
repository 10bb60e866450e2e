"""The planner. The daemon, start-time estimates and `gpu simulate` all call `plan`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from gpuvalet.model.config import Config
from gpuvalet.model.job import Grant, Job, Request
from gpuvalet.model.reason import Reason
from gpuvalet.model.snapshot import Snapshot
from gpuvalet.policy import waiting
from gpuvalet.policy.actions import Action, Keep, Refuse, Start, Wait
from gpuvalet.policy.board import Board, Room, without_gpus
from gpuvalet.policy.history import gpus_held
from gpuvalet.policy.order import Order
from gpuvalet.policy.placement import choose
from gpuvalet.policy.queue import Lane
from gpuvalet.policy.reservation import Reservation, reserve
from gpuvalet.policy.state import State

MAX_STARTS = 64  # in one plan; whoever applies it plans again


def plan(snapshot: Snapshot, state: State, config: Config, now: float, *, explain: bool = True) -> list[Action]:
    """Which jobs start, where, and why each of the rest waits.

    The snapshot's processes must be attributed to their jobs. Without `explain` the Wait actions are left out,
    and nothing else changes.
    """
    return _Round(snapshot, state, config, now, explain).play()


class _Round:
    """Gives each lane its turn, best first, on a scratch copy of the machine."""

    def __init__(self, snapshot: Snapshot, state: State, config: Config, now: float, explain: bool) -> None:
        self._snapshot, self._state, self._now, self._explain = snapshot, state, now, explain
        bookings = [booking for booking in state.bookings if booking.end > now]
        self._board = Board.of(snapshot, config, state.running, bookings)
        held = gpus_held(snapshot, state.running)
        self._order = Order(state.lanes, state.history, held, config.default_estimate_s, now)
        self._running = list(state.running)
        self._reservation: Reservation | None = None
        self._first_at_limit: dict[str, Job] = {}  # by user
        self._actions: list[Action] = []
        # Many lanes ask for the same, so these answers are kept by kind of request.
        self._with_room: dict[object, list[Room]] = {}
        self._unreservable: set[object] = set()

    def play(self) -> list[Action]:
        rest = {lane: self._awake(lane) for lane in self._state.lanes}
        fronts = {lane: job for lane, jobs in rest.items() if (job := next(jobs, None))}
        for _ in range(MAX_STARTS):
            lane = self._start_one(fronts)
            if lane is None:
                break
            if following := next(rest[lane], None):
                fronts[lane] = following
        return self._actions

    def _awake(self, lane: Lane) -> Iterator[Job]:
        return (job for job in lane.jobs.values() if job.id not in self._state.suspended)

    def _start_one(self, fronts: dict[Lane, Job]) -> Lane | None:
        """Take jobs from `fronts` until one starts, since that changes the shares and the order with them."""
        for lane in sorted(fronts, key=lambda lane: self._order.rank(lane, fronts[lane])):
            job = fronts.pop(lane)
            if start := self._find_start(job):
                self._apply(lane, start)
                return lane
            self._turn_away(job)
        return None

    # Starting

    def _find_start(self, job: Job) -> Start | None:
        if self._state.paused:
            return None
        grants, reason = self._find_grants(job), None
        if grants is None:
            if not (job.request.cpu_fallback and self._host_has_room(job, without_gpus(job.request))):
                return None
            grants, reason = (), waiting.fell_back(self._why_not(job))
        return Start(job, grants, reason, self._order.is_overdue(job), backfill=self._reservation is not None)

    def _find_grants(self, job: Job) -> tuple[Grant, ...] | None:
        request, rooms = job.request, self._rooms_for(job)
        if len(rooms) < request.gpus or not self._host_has_room(job, request):
            return None

        def cost(room: Room) -> int:
            """First a GPU that the user has booked, last one that somebody has booked for later."""
            return -1 if room.is_booked_by(job.user, self._now) else bool(room.bookings)

        rooms = [room for room in rooms if not self._obstacle(job, room)]
        if (spare := self._spare_gpus(job)) < request.gpus:
            further = sorted((room for room in rooms if not room.is_held_by(job.user)), key=cost)
            rooms = [room for room in rooms if room.is_held_by(job.user)] + further[: int(spare)]
        return choose(request, rooms, self._snapshot.distances, cost)

    def _apply(self, lane: Lane, start: Start) -> None:
        job = replace(start.job, grants=start.grants)
        if reservation := self._reservation_against(job):
            reservation.then.place(job)
        self._board.place(job)
        self._running.append(job)
        self._with_room.clear()
        self._order.note_start(lane, job, len(job.grants))
        self._actions.append(start)

    # Not starting

    def _turn_away(self, job: Job) -> None:
        if not job.request.wait:
            self._actions.append(Refuse(job, waiting.gave_up(self._why_not(job))))
        elif self._parent_fills_the_limit(job):
            self._actions.append(Refuse(job, waiting.limit_held_by_parent(job, self._most_gpus(job.user))))
        else:
            if self._explain:
                self._actions.append(Wait(job, self._why_not(job)))
            if self._is_over_limit(job):
                if job.request.gpus <= self._most_gpus(job.user):  # not so if the limit was lowered since
                    self._first_at_limit.setdefault(job.user, job)
            elif self._reservation is None and not self._state.paused:
                self._reserve(job)

    def _reserve(self, job: Job) -> None:
        kind = (*_kind(job), job.request.cpus, job.request.ram_mib, job.inside)
        if kind in self._unreservable:
            return
        distances = self._snapshot.distances
        self._reservation = reserve(job, self._board, self._running, distances, self._order.duration_s, self._now)
        if self._reservation:
            self._actions.append(Keep(job, self._reservation.grants, self._reservation.start))
        else:
            self._unreservable.add(kind)

    def _why_not(self, job: Job) -> Reason:
        request, board = job.request, self._board
        if self._state.paused:
            return waiting.PAUSED
        if request.gpus and self._snapshot.failure:
            return self._snapshot.failure
        if self._is_over_limit(job):
            reason = waiting.at_limit(job, board.devices_of(job.user), self._most_gpus(job.user))
            return waiting.behind(first, reason) if (first := self._first_at_limit.get(job.user)) else reason
        if not self._host_has_room(job, request):
            return waiting.for_host(request, board, self._reservation.job if self._reservation else None)
        return waiting.for_gpus(request, board, lambda room: self._obstacle(job, room))

    # What is in a job's way

    def _rooms_for(self, job: Job) -> list[Room]:
        """Those with room now, whoever they are booked or kept for."""
        kind, request = _kind(job), job.request
        if kind not in self._with_room:
            self._with_room[kind] = [
                room for room in self._board.rooms if room.has_room(request) and room.suits(request)
            ]
        return self._with_room[kind]

    def _obstacle(self, job: Job, room: Room) -> str | None:
        """What keeps a job from a GPU that has room for it now."""
        if booking := room.booking_against(job.user, self._now, self._expected_end(job)):
            soon = " from before this job would end" if booking.start > self._now else ""
            return f"booked by {booking.user}{soon}"
        if room.is_booked_by(job.user, self._now):
            return None  # a booking outranks a reservation
        reservation = self._reservation_against(job)
        if reservation and not reservation.then.rooms[self._board.rooms.index(room)].has_room(job.request):
            return f"kept for job {reservation.job.id}, which goes first"
        return None

    def _host_has_room(self, job: Job, request: Request) -> bool:
        reservation = self._reservation_against(job)
        return self._board.host_has_room(request) and (not reservation or reservation.then.host_has_room(request))

    def _reservation_against(self, job: Job) -> Reservation | None:
        """The reservation, unless the job would be gone by the time that it begins."""
        # The reservation may wait for this job's parent, which waits for this job.
        if self._reservation is None or job.inside or self._expected_end(job) <= self._reservation.start:
            return None
        return self._reservation

    def _expected_end(self, job: Job) -> float:
        return self._now + self._order.duration_s(job)

    # The limit on GPUs at once

    def _most_gpus(self, user: str) -> float:
        limits = self._state.limits.get(user)
        return math.inf if limits is None or limits.gpus is None else limits.gpus

    def _spare_gpus(self, job: Job) -> float:
        """What is left of the limit is kept for the user's first job that needs more, or it might never get it."""
        most = self._most_gpus(job.user)
        if most == math.inf:
            return most
        is_kept = job.user in self._first_at_limit and job.inside is None
        return 0 if is_kept else max(most - self._board.devices_of(job.user), 0)

    def _is_over_limit(self, job: Job) -> bool:
        lacking = job.request.gpus - self._spare_gpus(job)
        # Joining a GPU that the user already shares takes no further one.
        return lacking > 0 and lacking > sum(room.is_held_by(job.user) for room in self._rooms_for(job))

    def _parent_fills_the_limit(self, job: Job) -> bool:
        """Then it would wait for ever, since its parent waits for it."""
        if job.inside is None or job.request.cpu_fallback:
            return False
        held = [grant for other in self._running if other.id == job.inside for grant in other.grants]
        closed_to_it = [grant for grant in held if grant.memory_mib is None or not job.request.shares]
        return self._is_over_limit(job) and len(closed_to_it) + job.request.gpus > self._most_gpus(job.user)


def _kind(job: Job) -> tuple[object, ...]:
    request = job.request
    return request.gpus, request.gpu_ids, request.memory_mib, request.memory_pct
