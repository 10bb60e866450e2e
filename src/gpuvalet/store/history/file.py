"""history.db: its format, as the steps that lead to it, and the ways to open it.

A released step is never edited: a change is a new step. tests/store/formats holds a database of each format.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from gpuvalet.store.database import StoreFailure, is_on_network, known_version, whole

HOUR_S = 3600
# The width of a bucket in seconds, and for how long such buckets are kept. Hours last as long as the history does.
KEPT_S = {1: 6 * HOUR_S, 60: 8 * 86400, 600: 35 * 86400}
WIDTHS = (*KEPT_S, HOUR_S)

# Sums are whole numbers, so that they come out the same in any order. A `_mib` or `_c` is a peak.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE gpus (
            id INTEGER PRIMARY KEY, uuid TEXT NOT NULL UNIQUE, number INTEGER NOT NULL, name TEXT, total_mib INTEGER
        )""",
        """CREATE TABLE works (
            id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT NOT NULL UNIQUE, user TEXT, service TEXT,
            job INTEGER, submitted REAL, pid INTEGER, command TEXT, container TEXT, notebook TEXT,
            first INTEGER NOT NULL, last INTEGER NOT NULL
        )""",
        "CREATE INDEX works_by_last ON works (last)",
        "CREATE INDEX works_by_job ON works (job) WHERE job IS NOT NULL",
        # `listed_ms` is the time for which the holders were known, `load_ms` the load, and `power_ms` the power.
        """CREATE TABLE loads (
            width INTEGER, time INTEGER, gpu INTEGER,
            samples INTEGER, ms INTEGER, listed_ms INTEGER, power_ms INTEGER,
            held_ms INTEGER, used_ms INTEGER, idle_ms INTEGER, load_ms INTEGER, load_pct_ms INTEGER, energy_mj INTEGER,
            memory_mib INTEGER, temperature_c INTEGER,
            PRIMARY KEY (width, time, gpu)
        ) WITHOUT ROWID""",
        """CREATE TABLE uses (
            width INTEGER, time INTEGER, gpu INTEGER, work INTEGER,
            held_ms INTEGER, used_ms INTEGER, idle_ms INTEGER, load_ms INTEGER, load_pct_ms INTEGER, energy_mj INTEGER,
            memory_mib INTEGER, owner_mib INTEGER,
            PRIMARY KEY (width, time, gpu, work)
        ) WITHOUT ROWID""",
        """CREATE TABLE outages (
            width INTEGER, time INTEGER, service TEXT, down_ms INTEGER, asides INTEGER,
            PRIMARY KEY (width, time, service)
        ) WITHOUT ROWID""",
        # `time` is a job's end, or its start until then.
        """CREATE TABLE runs (
            job INTEGER, submitted REAL, time REAL NOT NULL, user TEXT NOT NULL, wait_s REAL, failed INTEGER NOT NULL,
            PRIMARY KEY (job, submitted)
        ) WITHOUT ROWID""",
        "CREATE INDEX runs_by_time ON runs (time)",
        "CREATE TABLE widths (width INTEGER PRIMARY KEY, kept_from INTEGER NOT NULL)",
    ),
)


class Locked(StoreFailure):
    """Another process is at work on the file."""


def open_for_recording(path: str) -> sqlite3.Connection:
    """It waits for neither a lock nor the disk. What makes its writes last is `settle`, in another process."""
    os.close(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))
    database = sqlite3.connect(path, isolation_level=None, timeout=0)
    try:
        version = known_version(database, path, len(MIGRATIONS))
        for setting in ("synchronous = OFF", "wal_autocheckpoint = 0", "cache_size = -256", "secure_delete = FAST"):
            database.execute(f"PRAGMA {setting}")
        database.execute(f"PRAGMA journal_mode = {'TRUNCATE' if is_on_network(path) else 'WAL'}")
        for number, statements in enumerate(MIGRATIONS[version:], version + 1):
            with whole(database):
                for statement in statements:
                    database.execute(statement)
                database.execute(f"PRAGMA user_version = {number}")
    except BaseException:
        database.close()
        raise
    return database


def open_beside(path: str) -> sqlite3.Connection:
    """For a child of the daemon."""
    database = sqlite3.connect(path, isolation_level=None, timeout=10)
    known_version(database, path, len(MIGRATIONS))
    return database


def settle(database: sqlite3.Connection) -> bool:
    """Move the WAL into the file, safely on the disk, and empty it. False when a reader was in the way."""
    return not database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]


@contextmanager
def explained(path: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.OperationalError, OSError) as error:
        raise (Locked if "locked" in str(error) else StoreFailure)(f"cannot use {path}: {error}.") from None
    except sqlite3.DatabaseError as error:
        if "closed database" in str(error):  # by another request's failure, between two pages of this one
            raise StoreFailure(f"{path} failed or was replaced while it was read.", "Try again.") from None
        if type(error) is not sqlite3.DatabaseError:  # its subclasses are our own mistakes
            raise
        raise StoreFailure(f"{path} is damaged: {error}.", "Move it aside to begin a new history.") from None
