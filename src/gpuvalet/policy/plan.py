"""The planner. The daemon, start-time estimates and `gpu simulate` all call `plan`."""

from __future__ import annotations

from collections.abc import Generator, Iterator

from gpuvalet.model.config import Config
from gpuvalet.model.job import Grant, Job
from gpuvalet.model.reason import Reason
from gpuvalet.model.snapshot import Snapshot
from gpuvalet.policy import waiting
from gpuvalet.policy.actions import Action, Keep, Refuse, Start, Wait
from gpuvalet.policy.board import Board, Room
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
    return list(_Round(snapshot, state, config, now, explain).actions())


class _Round:
    def __init__(self, snapshot: Snapshot, state: State, config: Config, now: float, explain: bool) -> None:
        self._snapshot, self._state, self._now, self._explain = snapshot, state, now, explain
        self._board = Board.of(snapshot, config, state.running, state.bookings)
        self._order = Order(
            state.lanes, state.history, gpus_held(snapshot, state.running), config.default_estimate_s, now
        )
        self._running = list(state.running)
        self._reservation: Reservation | None = None
        self._roomy: dict[object, list[int]] = {}  # by kind of request, until the next start
        self._unreservable: set[object] = set()

    def actions(self) -> Iterator[Action]:
        rest = {lane: self._awake(lane) for lane in self._state.lanes}
        fronts = {lane: job for lane, jobs in rest.items() if (job := next(jobs, None))}
        for _ in range(MAX_STARTS):
            for lane in sorted(fronts, key=lambda lane: self._order.rank(lane, fronts[lane])):
                if start := (yield from self._decide(fronts.pop(lane))):
                    yield start
                    self._order.note_start(lane, start.job, len(start.grants))
                    if following := next(rest[lane], None):
                        fronts[lane] = following
                    break  # the shares have changed, and the order with them
            else:
                return

    def _awake(self, lane: Lane) -> Iterator[Job]:
        return (job for job in lane.jobs.values() if job.id not in self._state.suspended)

    def _decide(self, job: Job) -> Generator[Action, None, Start | None]:
        request = job.request
        is_allowed = not self._state.paused and not self._is_over_limit(job)
        grants = self._place(job) if is_allowed else None
        if grants is not None:
            return self._start(job, grants)
        if request.cpu_fallback and not self._state.paused and self._board.host_has_room(request):
            return self._start(job, (), waiting.gave_up(self._reason(job)))
        if not request.wait:
            yield Refuse(job, waiting.gave_up(self._reason(job)))
            return None
        if self._explain:
            yield Wait(job, self._reason(job))
        if is_allowed and self._reservation is None and (reservation := self._reserve(job)):
            self._reservation = reservation
            yield Keep(job, reservation.grants, reservation.start)
        return None

    def _reserve(self, job: Job) -> Reservation | None:
        kind = (*_kind(job), job.request.cpus, job.request.ram_mib, job.inside)
        if kind in self._unreservable:
            return None
        distances = self._snapshot.distances
        reservation = reserve(job, self._board, self._running, distances, self._order.duration_s, self._now)
        if reservation is None:
            self._unreservable.add(kind)
        return reservation

    def _is_over_limit(self, job: Job) -> bool:
        limits = self._state.limits.get(job.user)
        if limits is None or limits.gpus is None:
            return False
        # Joining a GPU that the user already shares takes no further one.
        joinable = [at for at in self._with_room(job) if self._is_users(self._board.rooms[at], job)]
        further = job.request.gpus - len(joinable)
        return further > 0 and self._board.devices_of(job.user) + further > limits.gpus

    def _place(self, job: Job) -> tuple[Grant, ...] | None:
        request, board = job.request, self._board
        roomy = self._with_room(job)
        if len(roomy) < request.gpus or not board.host_has_room(request):
            return None
        then = self._board_to_respect(job)
        if then and not then.host_has_room(request):
            return None
        rooms = [board.rooms[at] for at in roomy if not self._obstacle(job, at)]
        limits = self._state.limits.get(job.user)
        spare = None if limits is None or limits.gpus is None else max(limits.gpus - board.devices_of(job.user), 0)
        is_tight = spare is not None and spare < request.gpus

        def cost(room: Room) -> int:
            if is_tight:
                return not self._is_users(room, job)
            # First a GPU that the user has booked, last one that somebody has booked for later.
            return min((-1 if b.user == job.user and b.start <= self._now else 1 for b in room.bookings), default=0)

        grants = choose(request, rooms, self._snapshot.distances, cost)
        if grants and spare is not None:
            joined = sum(
                any(grant.is_on(room.device) for grant in grants) for room in rooms if self._is_users(room, job)
            )
            return grants if len(grants) - joined <= spare else None
        return grants

    def _with_room(self, job: Job) -> list[int]:
        kind, request = _kind(job), job.request
        if kind not in self._roomy:
            rooms = enumerate(self._board.rooms)
            self._roomy[kind] = [at for at, room in rooms if room.has_room(request) and room.suits(request)]
        return self._roomy[kind]

    @staticmethod
    def _is_users(room: Room, job: Job) -> bool:
        return any(tenant.user == job.user for tenant, _ in room.tenants)

    def _board_to_respect(self, job: Job) -> Board | None:
        """The machine as the reservation needs it, when the job would still be running by then."""
        reservation = self._reservation
        # The reservation may wait for this job's parent, which waits for this job.
        if reservation is None or job.inside or self._now + self._order.duration_s(job) <= reservation.start:
            return None
        return reservation.then

    def _obstacle(self, job: Job, at: int) -> str | None:
        """What keeps a job from a GPU that has room for it now."""
        room = self._board.rooms[at]
        if room.bookings:
            if booking := room.booking_against(job.user, self._now, self._now + self._order.duration_s(job)):
                soon = " from before this job would end" if booking.start > self._now else ""
                return f"booked by {booking.user}{soon}"
            if any(booking.user == job.user and booking.start <= self._now for booking in room.bookings):
                return None  # a booking outranks a reservation
        then = self._board_to_respect(job)
        if then and self._reservation and not then.rooms[at].has_room(job.request):
            return f"kept for job {self._reservation.job.id}, which goes first"
        return None

    def _start(self, job: Job, grants: tuple[Grant, ...], reason: Reason | None = None) -> Start:
        if then := self._board_to_respect(job):
            then.place(job, grants)
        self._board.place(job, grants)
        self._running.append(job)
        self._roomy.clear()
        return Start(job, grants, reason, self._order.is_overdue(job), backfill=self._reservation is not None)

    def _reason(self, job: Job) -> Reason:
        request, board = job.request, self._board
        if self._state.paused:
            return waiting.PAUSED
        if request.gpus and self._snapshot.failure:
            return self._snapshot.failure
        if self._is_over_limit(job):
            return waiting.at_limit(job, board.devices_of(job.user), self._state.limits[job.user].gpus or 0)
        then = self._board_to_respect(job)
        if not board.host_has_room(request) or (then and not then.host_has_room(request)):
            return waiting.for_host(request, board, self._reservation.job if self._reservation else None)
        obstacles = {id(board.rooms[at]): self._obstacle(job, at) for at in self._with_room(job)}
        return waiting.for_gpus(request, board, lambda room: obstacles[id(room)])


def _kind(job: Job) -> tuple[object, ...]:
    request = job.request
    return request.gpus, request.gpu_ids, request.memory_mib, request.memory_pct
