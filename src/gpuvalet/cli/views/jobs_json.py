"""Jobs as JSON, one a line. Keys are added over time, and never renamed or removed."""

from __future__ import annotations

import json
from functools import cache

from gpuvalet.cli.views import times
from gpuvalet.cli.views.job_list import JobList

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuvalet.model.records import Record

_iso = cache(times.iso)  # a sweep's jobs share their times


def render(listing: JobList) -> str:
    # One call to the encoder, split afterwards; inside a string its quotes would be escaped.
    jobs = json.dumps([_job(job) for job in listing.jobs], check_circular=False).replace('{"id": ', '\n{"id": ')
    return f'{{"schema": 1, "paused": {json.dumps(listing.paused)}, "jobs": {jobs}}}\n'


def _job(job: Record) -> Record:
    reason, request, mean_pct = job["reason"], job["request"], job["mean_utilization_pct"]
    return {
        "id": job["id"],
        "user": job["user"],
        "name": job["name"],
        "command": job["command"],
        "state": job["state"],
        "reason": reason and reason["text"],
        "gpus": [index for index, _ in job["gpus"]],
        "exit_code": job["exit_code"],
        "submitted": _iso(job["submitted"]),
        "started": _iso(job["started"]),
        "ended": _iso(job["ended"]),
        "expected_start": _iso(job["expected_start"]),
        "reason_code": reason and reason["code"],
        "group": f"g{job['group']}",
        "kind": job["kind"],
        "priority": request["priority"],
        "time_limit_s": request["time_s"],
        "retried": job["retried"],
        "peak_memory_mib": job["peak_memory_mib"],
        "mean_utilization_pct": None if mean_pct is None else round(mean_pct, 1),
    }
