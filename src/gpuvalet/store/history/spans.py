"""Which buckets stand for a period, so that each moment of it is counted once?"""

import math
from collections.abc import Sequence
from sqlite3 import Connection
from typing import NamedTuple

from gpuvalet.store.history.file import WIDTHS
from gpuvalet.store.history.writing import kept_from

WITHIN = "width = ? AND time >= ? AND time < ?"


class Span(NamedTuple):
    width: int
    start: int
    end: int


def cover(database: Connection, since: float, until: float, step_s: int = 1) -> list[Span]:
    """In order, and no wider than `step_s` where narrower ones are kept. Where not, an edge is rounded outward."""
    kept = kept_from(database)

    def split(start: int, end: int, level: int) -> list[Span]:
        width = WIDTHS[level]
        if start >= end or not level:
            return [Span(width, start, end)] * (start < end)
        if start < (narrower_from := kept[WIDTHS[level - 1]]):
            stop = min(end, narrower_from)
            return [Span(width, start - start % width, stop + -stop % width), *split(stop, end, level)]
        first, last = start + -start % width, end - end % width
        if width > step_s or first >= last:
            return split(start, end, level - 1)
        return [*split(start, first, level - 1), Span(width, first, last), *split(last, end, level - 1)]

    return split(math.floor(since), math.ceil(until), len(WIDTHS) - 1)


def extent(database: Connection, spans: Sequence[Span]) -> tuple[int, int] | None:
    """From the first record in the spans to the end of the last one's bucket."""
    edges = [
        edge
        for span in spans
        for table in ("loads", "outages")
        for order in ("ASC", "DESC")
        for (time,) in database.execute(f"SELECT time FROM {table} WHERE {WITHIN} ORDER BY time {order} LIMIT 1", span)
        for edge in (time, time + span.width)
    ]
    return (min(edges), max(edges)) if edges else None


def of_job(database: Connection, job: int, submitted: float) -> tuple[int, int] | None:
    query = "SELECT min(first), max(last) FROM works WHERE job = ? AND submitted = ?"
    first, last = database.execute(query, (job, submitted)).fetchone()
    return None if first is None else (first, last)
