from dataclasses import dataclass

WARN, STOP = "warn", "stop"


@dataclass(frozen=True)
class IdleRules:
    """The `[idle]` table."""

    is_set: bool = False  # the table is there, so the daemon stays and watches
    after_s: float = 1800.0
    grace_s: float = 600.0
    action: str = WARN
    only_when_waiting: bool = False
    # Anything above one of these is work.
    gpu_pct: int = 0
    cpu_pct: int = 5  # of one core
    io_kib_per_s: int = 100
    power_pct: int = 10  # of the card's limit, above its resting draw
    protected_users: tuple[str, ...] = ()
    protected_commands: tuple[str, ...] = ()
    max_keep_s: float = 86400.0
