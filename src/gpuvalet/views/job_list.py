"""The daemon's answer to `jobs`, put together."""

from __future__ import annotations

from collections.abc import Iterable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuvalet.model.records import Record


class JobList:
    """Jobs stay dictionaries here: building 5,000 objects would take longer than printing them."""

    def __init__(self, replies: Iterable[Record]) -> None:
        self.jobs: list[Record] = []
        reply: Record = {"queued": 0, "paused": False}
        for reply in replies:
            if "columns" in reply:  # again, if the daemon was restarted meanwhile
                columns, self.jobs = reply["columns"], []
            for row in reply.get("rows", ()):
                job = dict(zip(columns, row, strict=True))
                job["reason"], job["request"] = reply["reasons"][job["reason"]], reply["requests"][job["request"]]
                self.jobs.append(job)
        self.queued: int = reply["queued"]
        self.paused: bool = reply["paused"]

    def add(self, jobs: list[Record]) -> None:
        """Those that the daemon does not know."""
        self.jobs = sorted(self.jobs + jobs, key=lambda job: job["id"])
        self.queued += sum(job["state"] == "queued" for job in jobs)


def likeness(job: Record) -> object:
    """Equal for jobs that differ only in id, name and command, so that a view formats the rest once."""
    is_like_its_group = job["state"] == "queued" and not job["retried"] and "slurm" not in job
    return (job["group"], id(job["reason"]), job["expected_start"]) if is_like_its_group else job["id"]
