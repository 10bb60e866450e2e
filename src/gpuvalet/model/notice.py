"""What people are told, and the `[notify]` table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NotifyRules:
    urls: tuple[str, ...] = ()


@dataclass(frozen=True)
class Notice:
    kind: str  # idle_warning, stopped, service_failed, job_ended, ...
    text: str
    uid: int | None = None  # whom it concerns
    for_admins: bool = False
    until_read: bool = False  # that user is also told when they next use `gpu`
