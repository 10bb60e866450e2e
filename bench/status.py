"""`gpu` with and without a daemon, beside `nvitop -1` and `gpustat`, on 8 GPUs with real processes."""

import shutil
import sys
from collections.abc import Iterator
from functools import partial

from bench.measure import call, family, medians, memory_mib, row
from bench.setup import Setup
from tests.machine import Machine

# Run from a small process, since a child's peak begins at its parent's size. As a subreaper it also gets the sampler.
_PEAK = """
import ctypes, os, sys
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_OPEN, 1, os.devnull, 1, 0)])
try:
    while True:
        print(os.wait3(0)[2].ru_maxrss)
except ChildProcessError:
    pass
"""


def run(setup: Setup) -> Iterator[str]:
    commands = {
        "gpu": [setup.own / "gpu"],
        "nvitop": [setup.peers / "nvitop", "-1"],
        "gpustat": [setup.peers / "gpustat"],
    }
    with setup.machine(8) as machine:
        running = 0
        for each in (4, 32):
            for gpu in range(8):
                for _ in range(each - running):
                    machine.occupy(gpu, "--mem", 500, "--util", 3)
            running = each
            times = medians({name: partial(call, machine, argv) for name, argv in commands.items()}, 15)
            peaks = {name: _peak_mib(machine, argv) for name, argv in commands.items()}
            own_ms, size = times.pop("gpu"), f"8 × {each}"
            yield row(f"`gpu`, {size}", own_ms, "ms", peers=times)
            yield row(f"`gpu`, {size}, of nvitop's time", own_ms / times["nvitop"], "", 0.5)
            yield row(f"`gpu`, {size}, peak RSS of its largest process", peaks.pop("gpu"), "MiB", 25, peaks)
            yield row(f"`gpu`, {size}, PSS with its sampler", _together_mib(machine), "MiB", 25)
            yield from _through_daemon(machine, commands, size)


def _through_daemon(machine: Machine, commands: dict[str, list[object]], size: str) -> Iterator[str]:
    machine.gpu("daemon", "start")
    times = medians({name: partial(call, machine, commands[name]) for name in ("gpu", "nvitop")}, 25)
    machine.gpu("daemon", "stop")
    for path in machine.home.iterdir():  # so that the next size is again measured with no trace of one
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    yield row(f"`gpu` with a daemon, {size}", times["gpu"], "ms", peers={"nvitop": times["nvitop"]})
    yield row(f"`gpu` with a daemon, {size}, of nvitop's time", times["gpu"] / times["nvitop"], "", 0.25)


def _peak_mib(machine: Machine, argv: list[object]) -> float:
    return max(map(int, call(machine, [sys.executable, "-S", "-c", _PEAK, *argv], keep_output=True).split())) / 1024


def _together_mib(machine: Machine) -> float:
    watch = machine.start("--watch", "600")
    watch.stdout.readline()
    total = memory_mib(family(watch.pid), "Pss")
    watch.kill()
    return total
