"""Do in a new Python what must not happen in the caller's: loading NVML, setting a umask, printing."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from typing import Any

from gpuvalet.api.errors import Error

_LIBRARY = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# Without the current folder on the path, where a student's random.py would be run.
_BOOT = (
    "import sys, importlib; sys.path[:] = [*filter(None, sys.path), sys.argv[1]];"
    "sys.exit(importlib.import_module(sys.argv[2]).main(sys.argv[3:]))"
)
COMMAND, CHORES = "gpuvalet.cli.main", "gpuvalet.api.chores"


def start(module: str, *words: str, stderr: int = subprocess.PIPE) -> subprocess.Popen[str]:
    """It has a session of its own, so that interrupting a kernel does not reach it."""
    try:
        return subprocess.Popen(
            [sys.executable, "-c", _BOOT, _LIBRARY, module, *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise Error(f"cannot start {sys.executable}: {error}.") from None


def run(module: str, *words: str) -> tuple[str, list[str]]:
    """What it printed, and its remarks."""
    with start(module, *words) as child:
        try:
            out, err = child.communicate()
        except BaseException:
            child.kill()
            raise
    said = [" ".join(part.split()) for part in f"\n{err}".split("\ngpu: ")[1:]]
    # The exit code reads 0 in a program that ignores SIGCHLD.
    if child.returncode or (said and not out and module == CHORES):
        raise Error(said[-1] if said else err.strip().rpartition("\n")[2] or f"exit code {child.returncode}")
    return out, said


def ask(module: str, *words: str) -> tuple[Any, list[str]]:
    """For one that prints JSON."""
    out, said = run(module, *words)
    try:
        return json.loads(out.strip().rpartition("\n")[2] if module == CHORES else out), said
    except ValueError:
        raise Error(said[-1] if said else f"gpuvalet got no answer from {sys.executable}.") from None
