"""Which jobs a person means: `12`, a range `12-20`, a group `g12`, or a name of one of their own."""

import re
from collections.abc import Sequence

from gpuvalet.daemon.requests.call import Call, storable
from gpuvalet.model.errors import BadInput, Failure
from gpuvalet.model.job import Job
from gpuvalet.store import jobs

MAX_TARGETS = 200_000
_MAX_SEARCHES = 1000
_NUMBERED = re.compile(r"(g?)(\d{1,15})(?:-(\d{1,15}))?", re.ASCII)


def could_be_an_id(name: str) -> bool:
    return bool(_NUMBERED.fullmatch(name))


def resolve(call: Call, targets: Sequence[str]) -> list[Job]:
    if sum(not target.isdecimal() for target in targets) > _MAX_SEARCHES:
        raise BadInput(f"give {_MAX_SEARCHES} names, groups or ranges at most.")
    ids: dict[int, None] = {}
    searched = 0
    for target in dict.fromkeys(targets):
        found = _ids_of(call, target)
        if not found:
            raise _no_such(target)
        ids.update(dict.fromkeys(found))
        if (searched := searched + len(found)) > MAX_TARGETS:
            raise BadInput(f"that is more than {MAX_TARGETS:,} jobs.", "Name fewer at once.")
    known = call.daemon.ledger.find(list(ids))
    if missing := ids.keys() - {job.id for job in known}:
        raise _no_such(str(min(missing)))
    return known


def _ids_of(call: Call, target: str) -> list[int]:
    database = call.daemon.ledger.database
    numbered = _NUMBERED.fullmatch(target)
    if not numbered:
        return jobs.ids_named(database, call.caller.uid, storable(target))
    if numbered[1]:
        return jobs.ids_in_group(database, int(numbered[2]))
    if numbered[3]:
        return jobs.ids_between(database, int(numbered[2]), int(numbered[3]), MAX_TARGETS + 1)
    return [int(numbered[2])]


def _no_such(target: str) -> Failure:
    what = f"job {target}" if could_be_an_id(target) else f"job of yours named {target[:80]!r}"
    return Failure(f"there is no {what}.", "`gpu jobs --all` lists them.")
