"""A request as its handler sees it. Nothing in the message is trusted until it has been checked here."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gpuvalet.daemon.accounts import Account
from gpuvalet.daemon.core import Daemon
from gpuvalet.daemon.server import Peer
from gpuvalet.model.errors import BadInput
from gpuvalet.model.job import Job
from gpuvalet.model.job_text import storable
from gpuvalet.model.process_id import ProcessId
from gpuvalet.model.records import Record

_Kind = TypeVar("_Kind", str, bool, list[Any], dict[str, Any])


@dataclass
class Call:
    daemon: Daemon
    peer: Peer
    caller: Account
    message: Record
    jobs: list[Job] = field(default_factory=list)  # those that it names, once the access rule has let them through
    process: tuple[ProcessId, int] | None = None  # likewise the process that it names, with its uid

    @property
    def is_admin(self) -> bool:
        return self.caller.is_admin(self.daemon.config)

    @property
    def config_error(self) -> str | None:
        """Why the configuration is not in force. That may quote a line of a file that only root can read."""
        if not (problem := self.daemon.config_problem):
            return None
        return str(problem) if self.is_admin else "it has a mistake, which `gpu daemon status` shows to an admin."

    def get(self, key: str, default: _Kind) -> _Kind:
        value = self.message.get(key)
        if value is None:
            return default
        if not isinstance(value, type(default)):
            raise _malformed(key)
        return value

    def number(self, key: str, least: float, most: float) -> float | None:
        value = self.message.get(key)
        if value is None:
            return None
        if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
            raise _malformed(key)
        return value

    def whole(self, key: str, least: int, most: int) -> int | None:
        value = self.number(key, least, most)
        if value is not None and value != math.floor(value):
            raise _malformed(key)
        return None if value is None else int(value)

    def text(self, key: str, most_chars: int) -> str | None:
        """Text that will be shown or stored."""
        value = self.get(key, "")
        if len(value) > most_chars:
            raise BadInput(f"{key} may have {most_chars} characters at most.")
        return storable(value) or None

    def words(self, key: str, most: int) -> list[str]:
        return exact_words(key, self.get(key, list[Any]()), most)


def exact_words(key: str, value: object, most: int) -> list[str]:
    """Words that will be handed to a process as they are."""
    if not isinstance(value, list) or len(value) > most:
        raise _malformed(key)
    try:
        if b"\0" in "".join(value).encode("utf-8", "surrogateescape"):
            raise _malformed(key)
    except (TypeError, UnicodeEncodeError):
        raise _malformed(key) from None
    return value


def _malformed(key: str) -> BadInput:
    return BadInput(f"the request's {key!r} is missing, malformed or out of range.")
