"""The buckets themselves, as finely as they are kept."""

from collections import defaultdict
from collections.abc import Iterator
from sqlite3 import Connection

from gpuvalet.model.records import Record
from gpuvalet.store.history.spans import WITHIN, Span

_A_PAGE = 400
_CARDS = f"""
SELECT time, gpu, ms / 1000.0 AS span_s, number, uuid, round(1.0 * load_pct_ms / load_ms, 1) AS utilization_pct,
    memory_mib AS memory_used_mib, total_mib AS memory_total_mib, temperature_c,
    round(1.0 * energy_mj / power_ms, 1) AS power_w
FROM loads JOIN gpus ON id = gpu WHERE {WITHIN} ORDER BY time, number"""
_USES = f"""
SELECT time, gpu, submitted, pid, user, command, container, notebook, job, service, memory_mib AS process_memory_mib,
    round(1.0 * load_pct_ms / load_ms, 1) AS process_utilization_pct,
    held_ms / 1000.0 AS held_s, used_ms / 1000.0 AS used_s, idle_ms / 1000.0 AS idle_s
FROM uses CROSS JOIN works ON id = work WHERE {WITHIN}"""


def pages(database: Connection, span: Span, job: tuple[int, float] | None = None) -> Iterator[list[Record]]:
    """A bounded number of whole buckets at a time, which may hold no row. No cursor stays open in between."""
    while span.start < span.end:
        ends = (f"SELECT time + 1 FROM {table} WHERE {WITHIN} ORDER BY time" for table in ("loads", "uses"))
        found = [end for query in ends for (end,) in database.execute(f"{query} LIMIT 1 OFFSET {_A_PAGE}", span)]
        end = min(found, default=span.end)
        yield _rows(database, span._replace(end=end), job)
        span = span._replace(start=end)


def _rows(database: Connection, span: Span, job: tuple[int, float] | None) -> list[Record]:
    uses: defaultdict[tuple[int, int], list[Record]] = defaultdict(list)
    cursor = database.execute(_USES, span)
    names = [column[0] for column in cursor.description[3:]]
    for time, gpu, submitted, *values in cursor:
        use = dict(zip(names, values, strict=True))
        if job in (None, (use["job"], submitted)):
            uses[time, gpu].append(use)
    nobody = [] if job else [dict.fromkeys(names)]
    cursor = database.execute(_CARDS, span)
    names = [column[0].replace("number", "gpu") for column in cursor.description[2:]]
    return [
        {"time": time, **dict(zip(names, values, strict=True)), **use}
        for time, gpu, *values in cursor
        for use in uses.get((time, gpu), nobody)
    ]
