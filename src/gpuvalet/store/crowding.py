"""Keep one user from filling the database: what goes early is their own. Each function takes a short step."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from sqlite3 import Connection
from typing import NamedTuple

from gpuvalet.store.database import transaction

MOST_EVENTS = 1_000_000
ROW_BYTES = 500  # a job's numbers and its index entries
_A_STEP, _BYTES_A_STEP = 4000, 8 << 20
# What a submission's jobs share is counted with the last of them, since it goes with that one.
_FOOTPRINTS = f"""
SELECT jobs.id, submission, ended IS NOT NULL,
    {ROW_BYTES} + length(CAST(command || summary || coalesce(argv, '') AS BLOB)) + CASE
        WHEN EXISTS (SELECT 1 FROM jobs AS later WHERE later.submission = jobs.submission AND later.id > jobs.id) THEN 0
        ELSE length(request) + coalesce(length(launch), 0) END
FROM jobs CROSS JOIN submissions ON submissions.id = submission WHERE jobs.id > ? AND uid = ? ORDER BY jobs.id"""
_WHOSE = "coalesce(actor, owner)"  # so that nobody can push out what an admin did to them
_STRETCH = "SELECT * FROM events WHERE id > ? ORDER BY id LIMIT ?"


class Footprint(NamedTuple):
    job: int
    submission: int
    is_finished: bool
    size: int


def used_bytes(database: Connection) -> int:
    pages, free, size = (
        database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)


def footprints(database: Connection, uid: int) -> Iterator[list[Footprint]]:
    """A user's jobs, oldest first, a few at a time. No cursor stays open in between."""
    after = 0
    while True:
        page, size = [], 0
        with closing(database.execute(_FOOTPRINTS, (after, uid))) as rows:
            for row in rows:
                page.append(Footprint(*row))
                size += page[-1].size
                if len(page) >= _A_STEP or size >= _BYTES_A_STEP:
                    break
        if not page:
            return
        after = page[-1].job
        yield page


def thin_events(database: Connection) -> Iterator[bool]:
    """Past `MOST_EVENTS`, whoever has the most loses the older half of theirs. It yields True between steps."""
    if database.execute("SELECT count(*) FROM events").fetchone()[0] <= MOST_EVENTS:
        return
    counts, after = Counter[int | None](), 0
    query = f"SELECT {_WHOSE}, count(*), max(id) FROM ({_STRETCH}) GROUP BY 1"
    newest = database.execute("SELECT max(id) FROM events").fetchone()[0]
    while after < newest and (rows := database.execute(query, (after, _A_STEP)).fetchall()):
        counts.update({uid: count for uid, count, _ in rows})
        after = max(last for *_, last in rows)
        yield True
    for uid, count in counts.most_common(1):
        left, after = count // 2, 0
        query = f"SELECT id, {_WHOSE} IS ? FROM ({_STRETCH})"
        while left and (rows := database.execute(query, (uid, after, _A_STEP)).fetchall()):
            theirs = [(event,) for event, is_theirs in rows if is_theirs][:left]
            with transaction(database):
                database.executemany("DELETE FROM events WHERE id = ?", theirs)
            left, after = left - len(theirs), rows[-1][0]
            yield True
