"""Read config.toml. Every mistake is named with its line."""

import codecs
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gpuvalet.model.config import Config
from gpuvalet.model.errors import BadInput
from gpuvalet.model.units import parse_duration, parse_gpu_ids, parse_memory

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


# key -> (field of Config, parser)
KEYS: dict[str, tuple[str, Callable[[object], Any]]] = {
    "defaults.mem": ("default_memory", lambda value: parse_memory(_text(value))),
    "defaults.grace": ("grace_s", _duration(0, 3600)),
    "pool.exclude": ("excluded_gpus", _gpus),
    "sampling.interval": ("sampling_interval_s", _duration(0.05, 3600)),
}
_TABLES = {key.partition(".")[0] for key in KEYS}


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
    values = {}
    for key, value in _settings(_parse(text, path)):
        try:
            if key not in KEYS:
                raise BadInput("unknown key.", _nearest(key, value))
            field, parse = KEYS[key]
            values[field] = parse(value)
        except BadInput as error:
            raise BadInput(f"{path}{_place_of(key, text)}: {key}: {error.cause}", error.advice) from None
    return Config(**values)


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
        raise BadInput(f"{path} is not valid TOML: {error}.", 'Sizes and times go in quotes: mem = "8G".') from None
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply.") from None


def _settings(document: dict[str, Any]) -> Iterator[tuple[str, object]]:
    for name, value in document.items():
        if name in _TABLES and isinstance(value, dict):
            yield from ((f"{name}.{key}", inner) for key, inner in value.items())
        else:
            yield name, value


def _nearest(key: str, value: object) -> str:
    from difflib import SequenceMatcher

    def likeness(known: str) -> float:
        typed = key.lower()[:100]
        whole = SequenceMatcher(None, typed, known).ratio()
        return max(whole, SequenceMatcher(None, typed.rpartition(".")[2], known.rpartition(".")[2]).ratio())

    if isinstance(value, dict) and "." not in key:
        return f"The nearest known table is [{max(sorted(_TABLES), key=likeness)}]."
    table, _, name = max(KEYS, key=likeness).partition(".")
    return f"The nearest known key is {name}, under [{table}]."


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
