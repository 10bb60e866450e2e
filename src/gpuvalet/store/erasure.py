"""Take one person out of both databases. A file is then written anew, since a deleted row can linger in it."""

import json
import re
from sqlite3 import Connection
from typing import Any

from gpuvalet.store import journal
from gpuvalet.store.database import StoreFailure, transaction, whole
from gpuvalet.store.history.file import settle

_NOBODY = "somebody"
_SUBMISSIONS = "SELECT id FROM submissions WHERE user = :user OR uid = :uid"
_JOBS = f"jobs WHERE ended IS NOT NULL AND submission IN ({_SUBMISSIONS})"
_IN_STATE = {
    "events": f"events WHERE actor = :uid OR owner = :uid OR (target IS NULL AND job IN (SELECT id FROM {_JOBS}))",
    "jobs": _JOBS,
    "notices": "unread WHERE uid = :uid",
    "bookings": "bookings WHERE (user = :user OR uid = :uid) AND ends <= :now",
}
_IN_HISTORY = {
    "samples": "uses WHERE work IN (SELECT id FROM works WHERE user = :user)",
    "processes": "works WHERE user = :user",
    "runs": "runs WHERE user = :user",
}
_PROSE = {"events": ("reason", "target", "outcome"), "unread": ("text",)}


def uid_on_record(database: Connection, user: str) -> int | None:
    """For an account that is gone."""
    row = database.execute("SELECT uid FROM submissions WHERE user = ? ORDER BY id DESC", (user,)).fetchone()
    return int(row[0]) if row else None


def finished_jobs(database: Connection, user: str, uid: int | None) -> list[int]:
    return [job for (job,) in database.execute(f"SELECT id FROM {_JOBS}", {"user": user, "uid": uid})]


def from_state(database: Connection, user: str, uid: int | None, now: float, *, dry_run: bool) -> dict[str, int]:
    whose = {"user": user, "uid": uid, "now": now}
    counts = _counts(database, _IN_STATE, whose)
    if not dry_run:
        with transaction(database):
            for rows in _IN_STATE.values():
                database.execute(f"DELETE FROM {rows}", whose)
            emptied = f"id IN ({_SUBMISSIONS}) AND NOT EXISTS (SELECT 1 FROM jobs WHERE submission = submissions.id)"
            database.execute(f"DELETE FROM submissions WHERE {emptied}", whose)
            _unname(database, user)
            if farewells := journal.fact(database, journal.KERNEL_FAREWELLS, {}):
                others = {name: each for name, each in farewells.items() if not name.startswith(f"{uid}:")}
                journal.set_fact(database, journal.KERNEL_FAREWELLS, others)
    return counts


def from_history(database: Connection, user: str, *, dry_run: bool) -> dict[str, int]:
    counts = _counts(database, _IN_HISTORY, {"user": user})
    if not dry_run:
        with whole(database):
            for rows in _IN_HISTORY.values():
                database.execute(f"DELETE FROM {rows}", {"user": user})
        rewrite(database)
    return counts


def rewrite(database: Connection) -> None:
    database.execute("VACUUM")
    if not settle(database):
        raise StoreFailure("the records are deleted, but a reader keeps their traces in the file.", "Erase again.")


def _counts(database: Connection, kinds: dict[str, str], whose: dict[str, Any]) -> dict[str, int]:
    return {kind: database.execute(f"SELECT count(*) FROM {rows}", whose).fetchone()[0] for kind, rows in kinds.items()}


def _unname(database: Connection, user: str) -> None:
    """Others' records name them too: "cancelled by ana", or as the neighbour of a job that ran out of memory."""
    name = re.compile(rf"(?<![\w./-]){re.escape(user)}(?![\w/-]|\.\w)")

    def without(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without(each) for key, each in value.items()}
        if isinstance(value, list):
            return [without(each) for each in value if not (isinstance(each, list) and each[2:3] == [user])]
        return name.sub(_NOBODY, value) if isinstance(value, str) and " " in value else value

    if not user.isdecimal():  # a bare uid would match every such number
        for table, columns in _PROSE.items():
            for column in columns:
                rows = database.execute(f"SELECT {column}, id FROM {table} WHERE instr({column}, ?)", (user,))
                changed = [(without(text), row) for text, row in rows]
                database.executemany(f"UPDATE {table} SET {column} = ? WHERE id = ?", changed)
    rows = database.execute("SELECT details, id FROM jobs WHERE instr(details, ?)", (json.dumps(user)[1:-1],))
    changed = [(json.dumps(without(json.loads(details))), job) for details, job in rows]
    database.executemany("UPDATE jobs SET details = ? WHERE id = ?", changed)
