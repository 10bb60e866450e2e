"""Add to the history, and forget what is past keeping. All are called inside a transaction."""

from collections.abc import Iterable, Sequence
from sqlite3 import Connection

from gpuvalet.model.job import ADOPTED, FAILED, Job
from gpuvalet.model.tally import Reading, Stretch, Work
from gpuvalet.store.history.file import HOUR_S, KEPT_S, WIDTHS

AT_ONCE = 2000  # rows forgotten, so that one pass never holds up the queue
_EFFORT = ("held_ms", "used_ms", "idle_ms", "load_ms", "load_pct_ms", "energy_mj")
_Row = tuple[object, ...]


def _adding(table: str, keys: Sequence[str], sums: Sequence[str], peaks: Sequence[str] = ()) -> str:
    columns = ("width", "time", *keys, *sums, *peaks)
    changes = [f"{name} = {name} + excluded.{name}" for name in sums]
    changes += [f"{name} = coalesce(max({name}, excluded.{name}), {name}, excluded.{name})" for name in peaks]
    return (
        f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))}) "
        f"ON CONFLICT ({', '.join(('width', 'time', *keys))}) DO UPDATE SET {', '.join(changes)}"
    )


_LOAD = _adding("loads", ["gpu"], ["samples", "ms", "listed_ms", "power_ms", *_EFFORT], ["memory_mib", "temperature_c"])
_USE = _adding("uses", ["gpu", "work"], _EFFORT, ["memory_mib", "owner_mib"])
_OUTAGE = _adding("outages", ["service"], ["down_ms", "asides"])


def add(database: Connection, stretches: Sequence[Stretch], widths: Sequence[int] = WIDTHS) -> None:
    gpus = {reading.uuid: reading for stretch in stretches for reading in stretch.readings}
    gpu_ids = {uuid: _gpu_id(database, reading) for uuid, reading in gpus.items()}
    work_ids = _work_ids(database, stretches)
    rows: dict[str, list[tuple[int, _Row]]] = {_LOAD: [], _USE: [], _OUTAGE: []}
    for time, ms, is_sample, readings, down, stepped_aside in stretches:
        for card in readings:
            gpu, energy_mj = gpu_ids[card.uuid], (card.power_w or 0) * ms
            known = is_sample, ms, ms * (card.shares is not None), ms * (card.power_w is not None)
            held = sum(share.part for share in card.shares or ())
            effort = _effort(ms, held, card.is_working, card.utilization_pct, energy_mj)
            rows[_LOAD].append((time, (gpu, *known, *effort, card.memory_used_mib, card.temperature_c)))
            for share in card.shares or ():
                effort = _effort(ms, share.part, share.is_working, share.utilization_pct, energy_mj * share.part)
                rows[_USE].append((time, (gpu, work_ids[share.work.key], *effort, share.memory_mib, share.owner_mib)))
        for name in {*down, *stepped_aside}:
            rows[_OUTAGE].append((time, (name, ms * (name in down), name in stepped_aside)))
    for statement, some in rows.items():
        database.executemany(statement, ((width, time - time % width, *row) for width in widths for time, row in some))


def add_runs(database: Connection, jobs: Iterable[Job]) -> None:
    """Of a job that is tried again, the first wait is kept."""
    database.executemany(
        "INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?) "
        "ON CONFLICT (job, submitted) DO UPDATE SET time = excluded.time, failed = excluded.failed",
        (
            (
                job.id,
                job.submitted,
                job.ended or job.started or job.submitted,
                job.user,
                _wait_s(job),
                job.state == FAILED,
            )
            for job in jobs
        ),
    )


def forget(database: Connection, now: float, keep_s: float) -> bool:
    """True when there is more to forget."""
    has_more, marks = False, kept_from(database)
    for width in WIDTHS:
        before = int(now - min(KEPT_S.get(width, keep_s), keep_s)) // HOUR_S * HOUR_S
        # What is forgotten does not come back with the clock; but a mark in the future was set by a wrong one.
        mark = max(before, marks[width]) if marks[width] <= now else int(now) // HOUR_S * HOUR_S
        if mark != marks[width]:
            database.execute("INSERT OR REPLACE INTO widths VALUES (?, ?)", (width, mark))
        for table in ("loads", "uses", "outages"):
            has_more |= _forget_some(database, f"{table} WHERE width = {width} AND", "time", before)
    has_more |= _forget_some(database, "runs WHERE", "time", before)
    return has_more or _forget_some(database, "works WHERE", "last", before)


def kept_from(database: Connection) -> dict[int, int]:
    """For each width, the time from which its buckets are complete."""
    return dict.fromkeys(WIDTHS, 0) | dict(database.execute("SELECT width, kept_from FROM widths"))


def _forget_some(database: Connection, rows: str, column: str, before: int) -> bool:
    old = f"FROM {rows} {column} < ?"
    last = database.execute(f"SELECT {column} {old} ORDER BY 1 LIMIT 1 OFFSET ?", (before, AT_ONCE)).fetchone()
    database.execute(f"DELETE {old}", (int(last[0]) + 1 if last else before,))
    return last is not None


def _effort(ms: int, part: float, is_working: bool | None, load_pct: int | None, energy_mj: float) -> _Row:
    held_ms = round(ms * part)
    used_ms, idle_ms = held_ms * (is_working is True), held_ms * (is_working is False)
    return held_ms, used_ms, idle_ms, ms * (load_pct is not None), ms * (load_pct or 0), round(energy_mj)


def _wait_s(job: Job) -> float | None:
    """From when it lacked nothing but room: a hold, `--at` and `--after` are no fault of the queue."""
    return None if job.started is None or job.kind == ADOPTED else max(job.started - (job.ready or job.submitted), 0)


def _gpu_id(database: Connection, card: Reading) -> int:
    row = database.execute("SELECT id, number, name, total_mib FROM gpus WHERE uuid = ?", (card.uuid,)).fetchone()
    known = row or (None, None, None, None)
    facts = card.number, card.name or known[2], card.memory_total_mib or known[3]
    if facts == known[1:]:
        return int(row[0])
    added = database.execute("INSERT OR REPLACE INTO gpus VALUES (?, ?, ?, ?, ?)", (known[0], card.uuid, *facts))
    return added.lastrowid or 0


def _work_ids(database: Connection, stretches: Sequence[Stretch]) -> dict[str, int]:
    seen: dict[str, tuple[Work, int, int]] = {}
    for stretch in stretches:
        start, end = stretch.time, stretch.time + stretch.ms // 1000 + 1
        for work in (share.work for card in stretch.readings for share in card.shares or ()):
            _, first, last = seen.get(work.key, (work, start, end))
            seen[work.key] = work, min(first, start), max(last, end)
    ids = {}
    for key, (work, first, last) in seen.items():
        if row := database.execute("SELECT id FROM works WHERE key = ?", (key,)).fetchone():
            database.execute(
                "UPDATE works SET first = min(first, ?), last = max(last, ?), command = coalesce(?, command), "
                "container = coalesce(?, container), notebook = coalesce(?, notebook) WHERE id = ?",
                (first, last, work.command, work.container, work.notebook, row[0]),
            )
            ids[key] = row[0]
        else:
            ids[key] = database.execute(f"INSERT INTO works VALUES (NULL{', ?' * 11})", (*work, first, last)).lastrowid
    return ids
