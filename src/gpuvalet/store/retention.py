"""Forget old jobs, and the logs that take too much room."""

from sqlite3 import Connection

MAX_FINISHED_JOBS = 100_000
AT_ONCE = 2000  # so that one pass never holds up the queue


def prune(database: Connection, before: float, most_log_bytes: int) -> list[int]:
    """Call inside a transaction. Returns the ids of the jobs whose logs are to go."""
    finished = "FROM jobs WHERE ended IS NOT NULL"
    last_kept = database.execute(f"SELECT ended {finished} ORDER BY ended DESC LIMIT 1 OFFSET ?", (MAX_FINISHED_JOBS,))
    jobs_before = max([before, *(row[0] for row in last_kept)])
    old = database.execute(f"SELECT id, submission {finished} AND ended < ? LIMIT ?", (jobs_before, AT_ONCE)).fetchall()
    database.executemany("DELETE FROM jobs WHERE id = ?", ((job_id,) for job_id, _ in old))
    database.executemany(
        "DELETE FROM submissions WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM jobs WHERE submission = ?1)",
        {(submission,) for _, submission in old},
    )
    database.execute(
        "DELETE FROM events WHERE id IN (SELECT id FROM events WHERE time < ? LIMIT ?)", (before, 4 * AT_ONCE)
    )
    database.execute("DELETE FROM bookings WHERE ends < ?", (before,))
    database.execute("DELETE FROM unread WHERE time < ?", (before,))

    excess = database.execute(f"SELECT total(log_bytes) {finished}").fetchone()[0] - most_log_bytes
    crowded_out = []
    if excess > 0:
        # One that is over the limit by itself goes first, or it would take everybody's older logs with it.
        query = f"SELECT id, log_bytes {finished} AND log_bytes > 0 ORDER BY log_bytes > ? DESC, ended LIMIT ?"
        for job_id, size in database.execute(query, (most_log_bytes, AT_ONCE)).fetchall():
            if excess > 0:
                crowded_out.append(job_id)
                excess -= size
    database.executemany("UPDATE jobs SET log_bytes = 0 WHERE id = ?", ((job_id,) for job_id in crowded_out))
    return [job_id for job_id, _ in old] + crowded_out
