"""A request that only services keep out, and that may not move them, would wait for ever. It is refused."""

from dataclasses import replace

from gpuvalet.model.job import PRIORITIES, Request
from gpuvalet.model.reason import Reason
from gpuvalet.model.units import format_memory, listed
from gpuvalet.policy.board import Board, Room
from gpuvalet.policy.displacement import is_outranked
from gpuvalet.policy.placement import choose
from gpuvalet.policy.residents import Resident

BARRED = "service_in_the_way"
_MOST_NAMED = 4


def barred(request: Request, board: Board, highest_priority: str | None = None) -> Reason | None:
    """`highest_priority` is the user's limit."""
    if not request.gpus or request.cpu_fallback or _fits_some_day(request, board):
        return None
    rooms = [room for room in _suited(request, board) if not _has_room(request, room, _fixed(request, room))]
    rooms = [room for room in rooms if _has_room(request, room, [])]
    if not choose(request, [room for room in _suited(request, board) if _has_room(request, room, [])], {}):
        return None  # it would not fit without them either
    named = [_described(resident, room, request) for room in rooms for resident in _fixed(request, room)]
    if len(named) > _MOST_NAMED:
        named[_MOST_NAMED - 1 :] = [f"{len(named) - _MOST_NAMED + 1} more"]
    verb = "is in the way, and does" if len(named) == 1 else "are in the way, and do"
    text = f"{listed(named)} {verb} not step aside for a {request.priority}-priority job."
    return Reason(BARRED, text, _advice(request, board, highest_priority, _fixed(request, rooms[0])[0].name))


def _suited(request: Request, board: Board) -> list[Room]:
    is_out = ("not in the pool", "in compute mode prohibited")
    return [room for room in board.rooms if room.suits(request) and room.closed not in is_out]


def _fixed(request: Request, room: Room) -> list[Resident]:
    return [
        resident
        for resident in room.residents
        if not resident.standing.stays_down
        and (not is_outranked(resident.standing, request.priority) or resident.standing.sighting.obstacle)
    ]


def _left_mib(room: Room, fixed: list[Resident]) -> int:
    """Once all else has gone. What is only presumed to be a service's may well go too."""
    sure = [sum(process.memory_mib or 0 for process in each.holding.own) + each.held_mib for each in fixed]
    return max(room.most_mib - sum(sure), room.available_mib)


def _has_room(request: Request, room: Room, fixed: list[Resident]) -> bool:
    if fixed and (not request.shares or room.device.compute_mode == "exclusive"):
        return False
    return not room.most_mib or (room.need_mib(request) or 0) <= _left_mib(room, fixed)


def _fits_some_day(request: Request, board: Board) -> bool:
    rooms = [room for room in _suited(request, board) if _has_room(request, room, _fixed(request, room))]
    return choose(request, rooms, {}) is not None


def _described(resident: Resident, room: Room, request: Request) -> str:
    standing = resident.standing
    why = f"priority {standing.service.priority}"
    if is_outranked(standing, request.priority):
        why = standing.sighting.obstacle or why
    size = f"{format_memory(mib)} on " if (mib := resident.used_mib + resident.held_mib) else ""
    return f"service {resident.name} ({size}{room.device.label}; {why})"


def _advice(request: Request, board: Board, highest_priority: str | None, example: str) -> str:
    ways, beyond_limit = [], ""
    enough = next((each for each in PRIORITIES if _fits_some_day(replace(request, priority=each), board)), None)
    if enough and PRIORITIES.index(enough) <= PRIORITIES.index(highest_priority or enough):
        ways.append(f"--priority {enough} to move it aside")
    elif enough:
        beyond_limit = f"It would take --priority {enough}, which an admin has to allow you. "
    sizes = {_left_mib(room, _fixed(request, room)) // 1024 for room in _suited(request, board)}
    for gib in sorted(sizes - {0}, reverse=True):
        if gib > 0 and _fits_some_day(replace(request, memory_mib=gib * 1024, memory_pct=None), board):
            ways.append(f"--mem {gib}G or less to run beside it")
            break
    return beyond_limit + (f"Use {', or '.join(ways)}." if ways else f"`gpu service stop {example}` stops it by hand.")
