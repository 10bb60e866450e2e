"""`make test-gpu`: the real driver, a queue of the suite's own, and a report to paste into a bug."""

import contextlib
import json
import os
import platform
import shutil
import subprocess
import sys

import pytest

from gpuvalet import __version__
from tests.machine import GPU

_FACTS = {}


class Hardware:
    def __init__(self, home, free):
        self.free, self.started = free, []  # the GPUs that nobody uses, as in `gpu --json`
        self.env = {**os.environ, "GPUVALET_HOME": str(home)}

    def start(self, *words):
        words = list(map(str, (GPU, *words)))
        self.started.append(
            subprocess.Popen(words, env=self.env, stdin=subprocess.DEVNULL, stdout=-1, stderr=-1, text=True)
        )
        return self.started[-1]

    def gpu(self, *words, expect=0):
        process = self.start(*words)
        output, errors = process.communicate(timeout=300)
        assert expect in (None, process.returncode), f"gpu {words[:1]} exited {process.returncode}: {errors[-500:]}"
        return output

    def json(self, *words):
        return json.loads(self.gpu(*words, "--json"))

    def card(self, uuid):
        return next(card for card in self.json()["gpus"] if card["uuid"] == uuid)

    def close(self):
        """Everything that it started is a job of its own queue."""
        self.gpu("cancel", "--all", expect=None)
        self.gpu("daemon", "stop", expect=None)
        for process in self.started:
            process.kill()
            with contextlib.suppress(ValueError):
                process.communicate()


def _status():
    """With the machine's own queue, whose grants and bookings also make a GPU not free."""
    done = subprocess.run([GPU, "--json", "--timeout", "60s"], capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"no GPU: {done.stderr.strip().splitlines()[0].removeprefix('gpu: ')}")
    status = json.loads(done.stdout)
    if status["source"] != "driver":
        pytest.skip("these GPUs are simulated")
    _FACTS["driver"] = status["driver"] + " (THE RIG, not hardware)" * ("NVML_RIG" in os.environ)
    for card in status["gpus"]:
        details = [card["name"], f"{card['memory_total_mib']} MiB", card["state"], card["mig"] and "MIG", card["error"]]
        _FACTS[f"GPU {card['index']}"] = ", ".join(filter(None, details))
    return status


@pytest.fixture(scope="session")
def free_at_first():
    return [card["uuid"] for card in _status()["gpus"] if card["state"] == "free" and card["mig"] is None]


@pytest.fixture
def hardware(tmp_path, free_at_first):
    cards = json.loads(subprocess.check_output([GPU, "--json", "--timeout", "60s"]))["gpus"]
    free = [card for card in cards if card["state"] == "free" and card["uuid"] in free_at_first]
    (tmp_path / "config.toml").write_text(f"pool.exclude = {[card['index'] for card in cards if card not in free]}\n")
    made = Hardware(tmp_path, free)
    yield made
    made.close()


@pytest.fixture
def card(hardware):
    return hardware.free[-1] if hardware.free else pytest.skip("no GPU is free, and none in use is touched")


@pytest.fixture
def python_with(hardware):
    """The interpreter in $GPU_PYTHON, or on the PATH, if it has that framework built for CUDA."""
    checks = {
        "torch": "assert torch.version.cuda",
        "tensorflow": "assert tensorflow.test.is_built_with_cuda()",
        "jax": "import jax_plugins",
    }

    def find(framework):
        python = os.environ.get("GPU_PYTHON") or shutil.which("python3") or sys.executable
        code = f"import {framework}; {checks[framework]}; print({framework}.__version__)"
        done = subprocess.run([python, "-c", code], capture_output=True, text=True, env=hardware.env)
        if done.returncode:
            pytest.skip(f"set GPU_PYTHON to a Python that has {framework} for CUDA")
        _FACTS[framework] = done.stdout.strip()
        return python

    return find


def pytest_terminal_summary(terminalreporter):
    """It names no user, host or command of anybody's."""
    lines = []
    for outcome in ("passed", "failed", "error", "skipped"):
        for report in terminalreporter.stats.get(outcome, ()):
            if "gpu" in report.keywords and "test_hardware" in report.nodeid:
                crash = getattr(report.longrepr, "reprcrash", None)
                why = report.longrepr[2].removeprefix("Skipped: ") if report.skipped else crash and crash.message
                lines.append(
                    f"{outcome:8}{report.head_line}" + (f"\n        {why.splitlines()[0][:300]}" if why else "")
                )
    if lines:
        system = f"Linux {platform.release()} {platform.machine()}, Python {platform.python_version()}"
        facts = [f"gpuvalet {__version__} on {system}", *(f"{name}: {fact}" for name, fact in _FACTS.items())]
        terminalreporter.section("report, to paste into a bug")
        terminalreporter.line("\n".join(["```", *facts, "", *lines, "```"]))
