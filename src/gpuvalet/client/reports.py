"""The client's side of the history: reports, raw samples, and erasing a person."""

import os
import time
from collections.abc import Iterable, Iterator

from gpuvalet.client.connection import follow
from gpuvalet.model.records import Record
from gpuvalet.model.report import Report, report_from
from gpuvalet.settings.home import Home

SAMPLE_COLUMNS = (
    "time",
    "span_s",
    "gpu",
    "uuid",
    "utilization_pct",
    "memory_used_mib",
    "memory_total_mib",
    "temperature_c",
    "power_w",
    "pid",
    "user",
    "command",
    "container",
    "notebook",
    "job",
    "service",
    "process_memory_mib",
    "process_utilization_pct",
    "held_s",
    "used_s",
    "idle_s",
)
_TIMEOUT_S = 120
_JUST_NOW_S = 2


def of_period(home: Home, since: float, until: float, user: str | None = None) -> Report:
    return assembled(_replies(home, report_request(**_period(since, until), user=user)))


def of_job(home: Home, target: str) -> Report:
    return assembled(_replies(home, report_request(job=target)))


def report_request(**about: object) -> Record:
    return {"op": "report", "in_parts": True, "zone": os.environ.get("TZ"), **about}


def assembled(replies: Iterable[Record]) -> Report:
    """An older daemon sends no parts, and one that died meanwhile has left some too many."""
    *earlier, last = replies
    parts = [reply["part"] for reply in earlier[len(earlier) - last.get("parts", 0) :]]
    return report_from({**last["report"], "gpus": [*last["report"]["gpus"], *parts]})


def samples(home: Home, since: float, until: float, job: str | None = None) -> Iterator[dict[str, object]]:
    """A row for each process on each GPU and one for a GPU with none, oldest first, as finely as they are kept."""
    request = {"op": "samples", **_period(since, until), "job": job}
    for reply in follow(home, request, timeout_s=_TIMEOUT_S):
        if rows := reply.get("samples"):
            request["after"] = rows[-1]["time"]  # should the daemon be restarted
            yield from rows


def erase(home: Home, user: str, *, dry_run: bool) -> dict[str, int]:
    """How much was erased, or would be, by kind."""
    return dict(_replies(home, {"op": "erase", "user": user, "dry_run": dry_run})[-1]["erased"])


def _period(since: float, until: float) -> Record:
    """One that ends now has no end: it takes in the latest second, and what a clock that was ahead has recorded."""
    return {"since": since, "until": None if until > time.time() - _JUST_NOW_S else until}


def _replies(home: Home, request: Record) -> list[Record]:
    return list(follow(home, request, timeout_s=_TIMEOUT_S))
