"""Read config.toml. Every mistake is named with its line."""

import codecs
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gpuvalet.model.config import Config, Limits
from gpuvalet.model.errors import BadInput
from gpuvalet.model.job import PRIORITIES
from gpuvalet.model.units import parse_duration, parse_gpu_ids, parse_memory, parse_size

MAX_BYTES = 256 * 1024


def _text(value: object) -> str:
    # A bare number is let through, so that the parser asks for its unit.
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadInput("expected text in quotes.")
    return str(value)


def _duration(least_s: float, most_s: float) -> Callable[[object], float]:
    def parse(value: object) -> float:
        seconds = parse_duration(_text(value))
        if not least_s <= seconds <= most_s:
            raise BadInput(f"{value!r} is out of range.", f"Give between {least_s:g}s and {most_s:g}s.")
        return seconds

    return parse


def _gpus(value: object) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise BadInput("expected a list.", "Write it like [0, 1].")
    return parse_gpu_ids(",".join(map(_text, value))) if value else ()


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise BadInput("expected true or false, without quotes.")
    return value


def _count(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise BadInput("expected a whole number, without quotes.")
    return value


def _names(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise BadInput("expected a list of names.", 'Write it like ["USER", "@GROUP"].')
    return tuple(value)


def _priority(value: object) -> str:
    if _text(value).lower() not in PRIORITIES:
        raise BadInput(f"{value!r} is not a priority.", f"Give {', '.join(PRIORITIES)}.")
    return _text(value).lower()


_CENTURY_S = 36500 * 86400
_ANYONE = "*"

# key -> (field of Config or of Limits, parser)
KEYS: dict[tuple[str, ...], tuple[str, Callable[[object], Any]]] = {
    ("shared",): ("shared", _flag),
    ("admins",): ("admins", _names),
    ("defaults", "mem"): ("default_memory", lambda value: parse_memory(_text(value))),
    ("defaults", "priority"): ("default_priority", _priority),
    ("defaults", "estimate"): ("default_estimate_s", _duration(1, _CENTURY_S)),
    ("defaults", "grace"): ("grace_s", _duration(0, 3600)),
    ("pool", "exclude"): ("excluded_gpus", _gpus),
    ("sampling", "interval"): ("sampling_interval_s", _duration(0.05, 3600)),
    ("retention", "jobs"): ("keep_jobs_s", _duration(1, _CENTURY_S)),
    ("retention", "logs"): ("keep_logs_mib", lambda value: parse_size(_text(value))),
    ("limits", _ANYONE, "gpus"): ("gpus", _count),
    ("limits", _ANYONE, "time"): ("time_s", _duration(0.1, _CENTURY_S)),
    ("limits", _ANYONE, "queued"): ("queued", _count),
    ("limits", _ANYONE, "priority"): ("priority", _priority),
}
_TABLES = {key[:length] for key in KEYS for length in range(1, len(key))}


def load_config(path: str) -> Config:
    """The configuration at `path`; the defaults when there is no such file."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return Config()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a configuration.")
    text = _decode(data)
    values: dict[str, Any] = {}
    limits: dict[str, dict[str, Any]] = {}
    for key, value in _settings(_parse(text, path), ()):
        try:
            if _general(key) not in KEYS:
                raise BadInput("unknown key.", _nearest(key, value))
            field, parse = KEYS[_general(key)]
            (limits.setdefault(key[1], {}) if key[0] == "limits" else values)[field] = parse(value)
        except BadInput as error:
            dotted = ".".join(key)
            raise BadInput(f"{path}{_place_of(dotted, text)}: {dotted}: {error.cause}", error.advice) from None
    return Config(**values, limits={name: Limits(**fields) for name, fields in limits.items()})


def _decode(data: bytes) -> str:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(text: str, path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(text)
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1][:100] if place else ""
        hint = 'Sizes and times go in quotes: mem = "8G".' if re.search(r"= *[\d.]+[a-zA-Z%]", line) else ""
        raise BadInput(f"{path} is not valid TOML: {error}{f': {line!r}' if line else ''}.", hint) from None
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply.") from None


def _general(key: tuple[str, ...]) -> tuple[str, ...]:
    return ("limits", _ANYONE, *key[2:]) if key[0] == "limits" and len(key) > 1 else key


def _settings(table: dict[str, Any], above: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    for name, value in table.items():
        key = (*above, name)
        if _general(key) in _TABLES and isinstance(value, dict):
            yield from _settings(value, key)
        else:
            yield key, value


def _nearest(key: tuple[str, ...], value: object) -> str:
    from difflib import SequenceMatcher

    def likeness(known: tuple[str, ...]) -> tuple[float, bool]:
        return SequenceMatcher(None, key[-1].lower()[:100], known[-1]).ratio(), known[:1] == key[:1]

    if isinstance(value, dict) and len(key) == 1:
        return f"The nearest known table is [{max(sorted({table[:1] for table in _TABLES}), key=likeness)[0]}]."
    *table, name = max(KEYS, key=likeness)
    heading = ".".join(table).replace(_ANYONE, key[1] if len(key) > 2 else "default")
    return f"The nearest known key is {name}, {f'under [{heading}]' if table else 'above the first table'}."


def _place_of(key: str, text: str) -> str:
    """`, line N` for where a dotted key is set. The TOML parser keeps no positions."""
    table = ""
    for number, line in enumerate(text.split("\n"), 1):
        bare = re.sub(r"""["' \t]""", "", line)
        if header := re.match(r"\[+([^\]]+)\]", bare):
            table = path = header[1]
        elif "=" in bare and not bare.startswith("#"):
            path = f"{table}.{bare.partition('=')[0]}".lstrip(".")
        else:
            continue
        is_inline_table = not header and key.startswith(f"{path}.")
        if path == key or path.startswith(f"{key}.") or is_inline_table:
            return f", line {number}"
    return ""
