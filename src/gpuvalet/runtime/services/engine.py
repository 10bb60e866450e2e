"""Containers under Docker or Podman, whose command lines agree."""

import contextlib
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpuvalet.model.service import PODMAN, Service
from gpuvalet.runtime.services.runner import ASK_S, Runner
from gpuvalet.runtime.services.trouble import Trouble, last_line

SLACK_S = 15  # for the engine to kill what is late, and to clear up
_START_S = 120
_UP = ("running", "restarting", "paused", "stopping")
_SHORT_ID_CHARS = 12
_ON_LOOPBACK = ("", "0.0.0.0", "127.0.0.1")


@dataclass(frozen=True)
class Container:
    id: str
    name: str
    status: str
    is_removed_on_stop: bool
    labels: dict[str, str]
    monitor_pid: int | None  # Podman's conmon
    image: str
    ports: tuple[int, ...]  # published on the host, and the same after a restart
    has_host_network: bool

    @property
    def is_up(self) -> bool:
        return self.status in _UP


def inspect(runner: Runner, engine: str, names: list[str]) -> list[Container]:
    """Those of the named containers that exist."""
    outcome = runner.run([engine, "container", "inspect", *names])
    if not any(absent in outcome.err.lower() for absent in ("no such container", "no such object")):
        outcome.checked()
    try:
        return [_container(details) for details in json.loads(outcome.out.strip() or "[]") or ()]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Trouble(f"the answer of `{engine} container inspect` makes no sense") from None


def named(runner: Runner, engine: str, name: str) -> list[Container]:
    # An engine takes an unknown name such as "db" for the beginning of some other container's id.
    return [each for each in inspect(runner, engine, [name]) if each.name == name or len(name) >= _SHORT_ID_CHARS]


def _container(details: Any) -> Container:
    return Container(
        id=details["Id"],
        name=details["Name"].lstrip("/"),
        status=details["State"]["Status"],
        is_removed_on_stop=bool(details["HostConfig"].get("AutoRemove")),
        labels=details["Config"].get("Labels") or {},
        monitor_pid=details["State"].get("ConmonPid"),
        image=details["Config"].get("Image") or "",
        ports=tuple(
            int(binding["HostPort"])
            for inner, bindings in (details["HostConfig"].get("PortBindings") or {}).items()
            for binding in bindings or ()
            if inner.endswith("/tcp") and binding["HostPort"].isdecimal() and binding["HostIp"] in _ON_LOOPBACK
        ),
        has_host_network=details["HostConfig"].get("NetworkMode") == "host",
    )


class Containers:
    """One container, or the replicas of a Compose service."""

    def __init__(self, engine: str, service: Service, runner: Runner, find: Callable[[], list[Container]]) -> None:
        self._engine, self._service, self._runner, self._find = engine, service, runner, find
        self.found: list[Container] = []

    def is_up(self) -> bool:
        self.found = self._find()
        return any(each.is_up for each in self.found)

    def obstacle(self) -> str | None:
        if not self._service.start and any(each.is_up and each.is_removed_on_stop for each in self.found):
            return "a stop would delete it (--rm), and it has no `start` command"
        return None

    def is_settled(self) -> bool:
        return not any(each.status == "restarting" for each in self.found)

    def stop(self, timeout_s: float) -> None:
        if not self.is_up():
            return
        if self._engine == PODMAN and (paused := [each.name for each in self.found if each.status == "paused"]):
            self._runner.run([PODMAN, "unpause", *paused])
        self._end("stop", "-t", str(math.ceil(timeout_s)), timeout_s=timeout_s + SLACK_S)

    def kill(self) -> None:
        # Unlike a signal to its process, either of these tells the restart policy to leave it down.
        if self.is_up():
            with contextlib.suppress(Trouble):
                self._end("kill", timeout_s=SLACK_S)
        if self.is_up():
            self._end("stop", "-t", "0", timeout_s=SLACK_S)

    def start(self) -> None:
        self.is_up()
        if not self.found:
            raise Trouble(f"{self._engine} has no container for {self._service.target}")
        if down := [each.name for each in self.found if not each.is_up]:
            self._runner.run([self._engine, "start", *down], min(self._service.start_timeout_s, _START_S)).checked()

    def last_words(self) -> str:
        for each in self.found:
            if not each.is_up:
                outcome = self._runner.run([self._engine, "logs", "--tail", "1", each.name])
                return "" if outcome.code else last_line(outcome.out + outcome.err)
        return ""

    def await_removal(self) -> None:
        """A --rm container keeps its name for a moment after it stops, and a new one could not take it."""
        deadline = time.monotonic() + ASK_S
        while any(each.is_removed_on_stop and not each.is_up for each in self._find()) and time.monotonic() < deadline:
            time.sleep(0.1)

    def _end(self, *words: str, timeout_s: float) -> None:
        outcome = self._runner.run([self._engine, *words, *(each.name for each in self.found if each.is_up)], timeout_s)
        if outcome.code and self.is_up():
            outcome.checked()
