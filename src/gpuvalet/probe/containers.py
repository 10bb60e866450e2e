"""Turn a container's id into the name that people know it by."""

import json
import os
import socket
from collections.abc import Iterable
from itertools import pairwise

from gpuvalet.probe import procfs

ENGINE_TIMEOUT_S = 0.5
MAX_ANSWER_BYTES = 16 * 1024 * 1024


def name_from_monitor(container_id: str, monitors: Iterable[int]) -> str | None:
    """Podman's and CRI-O's monitor, conmon, has the name on its command line, which every user can read."""
    for pid in monitors:
        argv = procfs.argv(pid)
        options = dict(pairwise(argv))
        if container_id in (options.get("-c"), options.get("--cid")):
            return options.get("-n") or options.get("--name")
    return None


def names_from_engines() -> dict[str, str]:
    """Names by id, from each local Docker engine that this user may ask."""
    chosen = os.environ.get("DOCKER_HOST", "")
    paths = [chosen.removeprefix("unix://")] if chosen.startswith("unix://") else []
    paths += [f"{os.environ.get('XDG_RUNTIME_DIR') or f'/run/user/{os.getuid()}'}/docker.sock", "/var/run/docker.sock"]
    names = {}
    for path in dict.fromkeys(paths):
        try:
            for container in _running_containers(path):
                # A linked container is also listed under /OTHER/ALIAS.
                name = min(container["Names"], key=lambda known: known.count("/"))
                names[container["Id"]] = name.lstrip("/")
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            continue
    return names


def _running_containers(path: str) -> list[dict[str, str]]:
    with socket.socket(socket.AF_UNIX) as engine:
        engine.settimeout(ENGINE_TIMEOUT_S)
        engine.connect(path)
        engine.sendall(b"GET /containers/json HTTP/1.0\r\nHost: docker\r\n\r\n")  # 1.0: the body comes unchunked
        with engine.makefile("rb") as answer:
            return list(json.loads(answer.read(MAX_ANSWER_BYTES).partition(b"\r\n\r\n")[2]))
