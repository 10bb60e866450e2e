from dataclasses import dataclass

OK, WARNING, FAILURE, NOT_APPLICABLE = "ok", "warning", "failure", "not_applicable"


@dataclass(frozen=True)
class Check:
    """What `gpu doctor` has to say of one thing."""

    name: str
    status: str
    seen: str
    fix: str | None = None
    command: str | None = None  # kept apart from the prose, so that it is never wrapped
