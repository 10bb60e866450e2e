"""Search the audit events, a bounded stretch at a time."""

from collections.abc import Iterator
from sqlite3 import Connection
from typing import NamedTuple

from gpuvalet.model.event import Event

STRETCH = 1000

# A submission is stored under its job's kind. Format 1 stored no owner, but a job's is known.
_QUERY = """
SELECT * FROM (
    SELECT events.id, time,
        CASE action WHEN 'batch' THEN 'submit' WHEN 'foreground' THEN 'run' WHEN 'adopted' THEN 'adopt'
            ELSE action END AS verb,
        reason, actor, job,
        coalesce(target, 'job ' || job || coalesce(' (' || coalesce(name, substr(summary, 1, 60)) || ')', '')) AS what,
        coalesce(owner, CASE WHEN target IS NULL THEN uid END) AS whose, outcome
    FROM events LEFT JOIN jobs ON jobs.id = job LEFT JOIN submissions ON submissions.id = submission
    WHERE events.id BETWEEN :low AND :high
)
WHERE (:since IS NULL OR time >= :since) AND (:until IS NULL OR time <= :until)
    AND (:uid IS NULL OR actor = :uid OR whose = :uid)
    AND (:job IS NULL OR job = :job OR (verb = 'submit' AND job = (SELECT submission FROM jobs WHERE id = :job)))
    AND (:actions IS NULL OR instr(',' || :actions || ',', ',' || verb || ','))
    AND (:service IS NULL OR what = 'service ' || :service)
    AND (:target IS NULL OR instr(lower(what), lower(:target)))
ORDER BY id DESC
"""


class Search(NamedTuple):
    since: float | None = None
    until: float | None = None
    uid: int | None = None  # who did it, or whose it was
    job: int | None = None
    actions: str | None = None  # with commas between
    service: str | None = None
    target: str | None = None  # a part of it


class Entry(NamedTuple):
    id: int
    time: float
    event: Event


def newest_first(database: Connection, search: Search) -> Iterator[list[Entry]]:
    """What each stretch holds of the search, which may be nothing. No cursor stays open in between."""
    first, last = (database.execute(f"SELECT {end}(id) FROM events").fetchone()[0] or 0 for end in ("min", "max"))
    for high in range(last, first - 1, -STRETCH):
        rows = database.execute(_QUERY, {**search._asdict(), "low": high - STRETCH + 1, "high": high})
        yield [Entry(event_id, moment, Event(*rest)) for event_id, moment, *rest in rows]
