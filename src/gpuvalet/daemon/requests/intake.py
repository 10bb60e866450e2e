"""What every new job goes through: its request is checked, given the defaults, and held against the limits."""

from __future__ import annotations

import re
import shlex
from collections.abc import Generator, Sequence
from dataclasses import replace

from gpuvalet.daemon.accounts import Account
from gpuvalet.daemon.requests.call import Call, storable
from gpuvalet.daemon.requests.targets import could_be_an_id, resolve
from gpuvalet.model.commands import summarize
from gpuvalet.model.errors import BadInput, Failure
from gpuvalet.model.job import DONE, PRIORITIES, Job, Request
from gpuvalet.model.reason import Reason
from gpuvalet.model.records import Record
from gpuvalet.model.secrets import mask
from gpuvalet.model.snapshot import Snapshot
from gpuvalet.model.units import MAX_GPUS, format_exact_duration, parse_gpu_ids
from gpuvalet.policy.admission import never_fits
from gpuvalet.policy.barring import barred
from gpuvalet.policy.board import Board
from gpuvalet.policy.limits import over_limit

MAX_TIME = 4e9  # seconds, as a length and as a moment
MAX_NAME_CHARS = 200
_SHOWN_CHARS = 1000


def refusal(reason: Reason) -> Failure:
    return Failure(reason.text, reason.advice)


def token_of(call: Call) -> str:
    token = call.get("token", "")
    if not re.fullmatch(r"[0-9a-f]{16,64}", token):
        raise BadInput("the request has no token.")
    return token


def request_of(call: Call) -> Request:
    config = call.daemon.config
    if call.daemon.config_problem and not call.daemon.shared:  # in shared mode it is not this user's to mend
        raise call.daemon.config_problem
    names = call.words("gpu_ids", MAX_GPUS)
    gpu_ids = parse_gpu_ids(",".join(names)) if names else ()
    gpus = call.whole("gpus", 0, MAX_GPUS)
    if gpu_ids and gpus not in (None, len(gpu_ids)):
        raise BadInput(f"--gpus {gpus} and --gpu-ids, which names {len(gpu_ids)}, disagree.", "Give only one of them.")
    gpus = len(gpu_ids) or (1 if gpus is None else gpus)
    memory = call.whole("memory_mib", 1, 1 << 30), call.number("memory_pct", 1e-9, 100)
    if any(memory) and not gpus:
        raise BadInput("--mem is GPU memory, and --gpus 0 asks for no GPU.", "For the host's memory, use --ram.")
    if not any(memory) and gpus and not call.get("whole", False):
        memory = config.default_memory
    priority = call.get("priority", config.default_priority)
    if priority not in PRIORITIES:
        raise BadInput(f"the priority must be one of {', '.join(PRIORITIES)}.")
    return Request(
        gpus=gpus,
        gpu_ids=gpu_ids,
        memory_mib=memory[0],
        memory_pct=None if memory[0] else memory[1],
        cpus=call.number("cpus", 0.01, 1e6),
        ram_mib=call.whole("ram_mib", 1, 1 << 30),
        time_s=call.number("time_s", 0.001, MAX_TIME),
        priority=priority,
        wait=call.get("wait", True),
        cpu_fallback=call.get("cpu_fallback", False),
    )


def with_conditions(call: Call, request: Request) -> Generator[Record, None, Request]:
    """Add what only a submitted job can ask for."""
    after = yield from resolve(call, call.words("after", 100_000))
    if lost := next((job for job in after if job.finished and job.state != DONE), None):
        raise Failure(f"job {lost.id} is already {lost.state}, so a job after it would never start.")
    return replace(
        request,
        retries=call.whole("retries", 0, 1000) or 0,
        after=tuple(job.id for job in after if not job.finished),
        at=call.number("at", 0, MAX_TIME),
        preemptible=call.get("preemptible", False),
    )


def within_limits(call: Call, owner: Account, request: Request, more_queued: int) -> tuple[Request, list[str]]:
    """The request as it will be run, and what its owner should know of that."""
    limits = owner.limits(call.daemon.config)
    if call.message.get("priority") is None and limits.priority:  # a default must not put anyone over their limit
        request = replace(request, priority=min(request.priority, limits.priority, key=PRIORITIES.index))
    if reason := over_limit(request, limits, call.daemon.ledger.queued_by[owner.uid] * bool(more_queued) + more_queued):
        raise refusal(reason)
    if request.time_s is None and limits.time_s is not None:
        return replace(request, time_s=limits.time_s), [
            f"your time limit here is {format_exact_duration(limits.time_s)} a job"
        ]
    return request, []


def admit(call: Call, request: Request, inside: Job | None = None, *, fresh: bool) -> Generator[None, None, Snapshot]:
    """Refuse what could never run. A refusal is always based on a new look at the machine."""
    daemon = call.daemon

    def by_services(snapshot: Snapshot) -> Reason | None:
        if not (services := list(daemon.ledger.services.values())):
            return None
        board = Board.of(snapshot, daemon.config, daemon.ledger.running.values(), (), services)
        return barred(request, board, call.caller.limits(daemon.config).priority, inside.id if inside else None)

    snapshot = daemon.observer.snapshot
    if fresh or snapshot is None or never_fits(request, snapshot, daemon.config, inside):
        snapshot = yield from daemon.observer.fresh()
        if reason := never_fits(request, snapshot, daemon.config, inside):
            raise refusal(reason)
    if request.gpus and (not daemon.steward.has_looked or by_services(snapshot)):
        yield from daemon.steward.fresh()
        snapshot = yield from daemon.observer.fresh()
        if reason := by_services(snapshot):
            raise refusal(reason)
    if daemon.files.disk_is_full():
        raise Failure(
            f"the disk that holds {daemon.home.folder} is full, so no new job is taken.",
            daemon.files.how_to_make_room(),
        )
    return snapshot


def checked_name(name: object) -> str | None:
    if name is not None and (not isinstance(name, str) or len(name) > MAX_NAME_CHARS):
        raise BadInput(f"a name is text of {MAX_NAME_CHARS} characters at most.")
    if name and could_be_an_id(name):
        raise BadInput(f"the name {name!r} would read as a job's id.", "Put a word in it.")
    return storable(name) if name else None


def shown(argv: Sequence[str]) -> tuple[str, str]:
    """A command in full and in short, fit to be stored and shown to others."""
    words, room = [], 2 * _SHOWN_CHARS
    for word in argv:
        words.append(storable(word[:room]))
        if (room := room - len(word) - 1) <= 0:
            break
    masked = mask(words)
    return shlex.join(masked)[:_SHOWN_CHARS], (summarize(masked) or "")[:_SHOWN_CHARS]
