from dataclasses import dataclass


@dataclass(frozen=True)
class IdleRules:
    """The `[idle]` table."""

    is_set: bool = False  # the table is there, so the daemon stays and watches
