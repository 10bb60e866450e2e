"""Rebuild the status that another machine sent, so that every key is there, of its type and of a bounded size.

It may come from another release, or be hostile. A value that does not fit is unknown, and an unknown key is dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from gpuvalet.model.errors import Failure
from gpuvalet.model.records import Record
from gpuvalet.model.secrets import mask
from gpuvalet.policy.occupancy import BUSY, FREE, IDLE, RESERVED, UNKNOWN

MAX_GPUS, MAX_INSTANCES, MAX_PROCESSES = 64, 16, 5000
_MAX_NAME_CHARS, _MAX_PROSE_CHARS = 256, 1000
_MAX_LISTED = 200
_Reader = Callable[[object], object]


def _name(value: object, most: int = _MAX_NAME_CHARS) -> str | None:
    return value[:most].encode(errors="replace").decode() if isinstance(value, str) else None


def _prose(value: object) -> str | None:
    return _name(value, _MAX_PROSE_CHARS)


def _command(value: object) -> str | None:
    """Masked before it is cut, or the end that tells a password could be lost."""
    return _prose(mask((value[: 4 * _MAX_PROSE_CHARS],))[0]) if isinstance(value, str) else None


def _number(value: object) -> float | None:
    return value if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1 << 32 else None


def _whole(value: object) -> int | None:
    return None if (number := _number(value)) is None else round(number)


def _flag(value: object) -> bool:
    return value is True


def _state(value: object) -> object:
    return value if value in (FREE, IDLE, BUSY, RESERVED) else UNKNOWN


def _ids(value: object) -> list[int]:
    return [each for each in map(_whole, value[:_MAX_LISTED]) if each is not None] if isinstance(value, list) else []


def _all(reader: _Reader, keys: str) -> dict[str, _Reader]:
    return dict.fromkeys(keys.split(), reader)


_HOST = (
    _all(_name, "time driver source") | _all(_prose, "error queue_error") | {"waiting_jobs": _whole, "paused": _flag}
)
_DEVICE = {
    "index": _whole,
    **_all(_name, "uuid name"),
    "state": _state,
    "error": _prose,
    **_all(_whole, "memory_used_mib memory_total_mib memory_free_mib unattributed_mib utilization_pct temperature_c"),
    **_all(_number, "power_w power_limit_w"),
    **_all(_flag, "unified_memory excluded"),
    "jobs": _ids,
    "booked_by": _name,
}
_PROCESS = {
    **_all(_whole, "pid memory_mib job slurm_job mig"),
    **_all(_name, "user container unit service type"),
    "command": _command,
    "notebook": _prose,
    **_all(_number, "idle_s age_s"),
}
_SERVICE = _all(_name, "name state priority")


def checked_status(sent: object) -> Record:
    if not isinstance(sent, dict) or not isinstance(sent.get("gpus"), list):
        raise Failure("its gpuvalet printed no status")
    if sent.get("schema") != 1:
        raise Failure("its gpuvalet is of a release that this one cannot read")
    gpus = _records(sent["gpus"], "index", MAX_GPUS, "GPUs")
    if sum(len(each) for gpu in gpus if isinstance(each := gpu.get("processes"), list)) > MAX_PROCESSES:
        raise Failure(f"it lists over {MAX_PROCESSES:,} processes")
    services = sent["services"][:_MAX_LISTED] if isinstance(sent.get("services"), list) else []
    return {
        "hostname": _name(sent.get("host")),
        **_read(sent, _HOST),
        "services": [_read(each, _SERVICE) for each in services if isinstance(each, dict)],
        "gpus": [_gpu(each) for each in _once_each(gpus)],
    }


def _gpu(sent: Record) -> Record:
    processes = _records(sent.get("processes"), "pid", MAX_PROCESSES, "processes")
    instances = _once_each(_records(sent.get("mig"), "index", MAX_INSTANCES, "MIG instances of a GPU"))
    return {
        **_read(sent, _DEVICE),
        "processes": [_read(each, _PROCESS) for each in processes],
        "processes_known": isinstance(sent.get("processes"), list) and sent.get("processes_known") is not False,
        "mig": [_read(each, _DEVICE) for each in instances] if isinstance(sent.get("mig"), list) else None,
    }


def _records(value: object, key: str, most: int, what: str) -> list[Record]:
    """Those that have a number under `key`."""
    if not isinstance(value, list):
        return []
    if len(value) > most:
        raise Failure(f"it lists over {most:,} {what}")
    return [each for each in value if isinstance(each, dict) and _whole(each.get(key)) is not None]


def _once_each(devices: list[Record]) -> list[Record]:
    return list({_whole(each["index"]): each for each in devices}.values())


def _read(sent: Record, readers: Mapping[str, _Reader]) -> Record:
    return {key: read(sent.get(key)) for key, read in readers.items()}
