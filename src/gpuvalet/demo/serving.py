"""A stand-in for a service's control script: start, stop and running."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from gpuvalet.probe import procfs
from gpuvalet.probe.simulated import SimulatedMachine
from gpuvalet.settings.home import Home


def table(script: Path, gpu: int, priority: str) -> str:
    """Its part of config.toml."""
    keys = {verb: [sys.executable, str(script), verb] for verb in ("start", "stop", "running")}
    settings = {**keys, "pidfile": str(script.with_suffix(".pid")), "gpus": [gpu], "priority": priority}
    return f"[services.{script.stem}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())


def serve(*, gpu: int, gib: float) -> None:
    script, verb = Path(sys.argv[0]).resolve(), sys.argv[1]
    pidfile = script.with_suffix(".pid")
    pid = int(pidfile.read_text()) if pidfile.exists() else 0
    is_running = str(script) in procfs.argv(pid)
    if verb == "serve":
        if SimulatedMachine(Home().simulation or "").claim(gpu, round(gib * 1024), 0):
            pidfile.write_text(str(os.getpid()))
            print("ready", flush=True)
            signal.pause()
    elif verb == "start" and not is_running:
        argv = [sys.executable, str(script), "serve"]
        server = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
        sys.exit(0 if server.stdout and server.stdout.readline() else "CUDA out of memory.")
    elif verb == "stop" and is_running:
        os.kill(pid, signal.SIGTERM)
    elif verb == "running":
        sys.exit(not is_running)
