"""gpuvalet and its peers, each installed as a user would have it, and rigs to run them on."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.machine import RIG, Machine

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build/bench"


class Setup:
    def __init__(self) -> None:
        self.own = environment("own", str(ROOT))
        self.peers = environment("peers", "nvitop", "gpustat")
        self.tsp = shutil.which("tsp")
        self.pueue = _pueue()
        subprocess.run([sys.executable, RIG, "up", BUILD / "rig"], check=True, stdout=subprocess.DEVNULL)

    @contextmanager
    def machine(self, gpus: int) -> Iterator[Machine]:
        with tempfile.TemporaryDirectory(prefix="gpuvalet-bench-") as folder:
            machine = Machine(folder, BUILD / "rig/lib", gpus, gpu=self.own / "gpu")
            try:
                yield machine
            finally:
                machine.close()


def environment(name: str, *packages: str) -> Path:
    tools = BUILD / name / "bin"
    if not tools.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", tools.parent], check=True)
    pip = [sys.executable, "-m", "pip", "--python", tools / "python", "install", "-qq", *packages]
    subprocess.run(pip, check=True)
    return tools


def _pueue() -> Path | None:
    """The folder of pueue and pueued: from PATH, or from conda-forge where micromamba is at hand."""
    if found := shutil.which("pueued"):
        return Path(found).parent
    tools = BUILD / "pueue/bin"
    if not tools.exists() and shutil.which("micromamba"):
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", tools.parent, "-c", "conda-forge", "pueue"], capture_output=True
        )
    return tools if (tools / "pueued").exists() else None
