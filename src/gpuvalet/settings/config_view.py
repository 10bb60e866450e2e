"""A configuration in the words of config.toml, so that what is shown can be saved and read back."""

from typing import Any

from gpuvalet.model.config import Config


def as_tables(config: Config) -> dict[str, Any]:
    memory_mib, memory_pct = config.default_memory
    return {
        "shared": config.shared,
        "admins": list(config.admins),
        "defaults": {
            "priority": config.default_priority,
            "mem": _size(memory_mib) if memory_mib else memory_pct and f"{memory_pct:g}%",
            "estimate": _time(config.default_estimate_s),
            "grace": _time(config.grace_s),
        },
        "pool": {"exclude": [int(name) if name.isdecimal() else name for name in config.excluded_gpus]},
        "sampling": {"interval": _time(config.sampling_interval_s)},
        "retention": {"jobs": _time(config.keep_jobs_s), "logs": _size(config.keep_logs_mib)},
        "limits": {
            name: {
                "gpus": limits.gpus,
                "time": limits.time_s and _time(limits.time_s),
                "queued": limits.queued,
                "priority": limits.priority,
            }
            for name, limits in config.limits.items()
        },
    }


def _size(mib: int) -> str:
    return f"{mib}M" if mib % 1024 else f"{mib // 1024}G"


def _time(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds and not seconds % size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.12g}s"
