"""The queue, beside task-spooler and Pueue where they are installed."""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count as numbers_from
from pathlib import Path
from statistics import median

from bench.measure import call, cpu_s, family, medians, memory_mib, milliseconds, row
from bench.setup import Setup
from bench.spoolers import Gpuvalet, Spooler, installed
from tests.machine import Machine, until

_STAMP = "date +%s%N >> stamps"
_IDLE_S = 30
_OPERATIONS = {"submit": "submit -- sleep 600", "cancel": "cancel {id}", "`gpu jobs`": "jobs", "`gpu`": ""}


def run(setup: Setup) -> Iterator[str]:
    def compared(measure: str, target: float | None, unit: str, slots: int, take: Callable[..., float | None]) -> str:
        results = {}
        for kind in installed(setup):
            with setup.machine(slots) as machine:
                results[kind.name] = take(kind(setup, machine, slots), machine)
        own = results.pop("gpuvalet")
        return row(measure, own, unit, target, {name: value for name, value in results.items() if value is not None})

    with setup.machine(1) as machine:
        bare = medians({"": partial(call, machine, [setup.own / "python", "-c", "import argparse"])}, 20)[""]
    yield row("Python with argparse, doing nothing", bare, "ms")
    yield compared("submit", 50, "ms", 8, _submit)
    yield compared("submit to start", 100, "ms", 8, _submit_to_start)
    yield compared("one job's end to the next one's start", 50, "ms", 8, _gap)
    yield compared("500 jobs of `true` on 8 GPUs", 5, "s", 8, _drain)
    yield compared("list all, 500 queued", None, "ms", 1, partial(_listing, 500))
    yield compared("list all, 5,000 queued", 120, "ms", 1, partial(_listing, 5000))
    yield _json_listing(setup)
    yield from _idle(setup)
    yield from _growth(setup)
    if len(installed(setup)) < 3:
        print("Not every peer is installed: task-spooler (tsp) and Pueue (pueued) are looked for.", file=sys.stderr)


def _stamps(machine: Machine, count: int) -> list[float]:
    path: Path = machine.cwd / "stamps"
    until(lambda: path.exists() and path.read_text().count("\n") >= count, "the jobs", timeout=120)
    return [int(word) / 1e6 for word in path.read_text().split()]


def _submit(spooler: Spooler, machine: Machine) -> float:
    return medians({"": partial(spooler.submit, ["sleep", "600"])}, 40)[""]


def _submit_to_start(spooler: Spooler, machine: Machine) -> float:
    delays = []
    for count in range(1, 16):
        began = time.time_ns() / 1e6
        spooler.submit(["sh", "-c", _STAMP])
        delays.append(_stamps(machine, count)[-1] - began)
    return median(delays)


def _gap(spooler: Spooler, machine: Machine) -> float:
    """Seven of the eight slots are held, so the jobs follow each other on the last."""
    spooler.submit_many(["sleep", "600"], 7)
    return _chain(spooler, machine)


def _chain(spooler: Spooler, machine: Machine, behind: int = 0) -> float:
    spooler.submit(["sh", "-c", "while [ ! -e go ]; do sleep 0.05; done"])
    spooler.submit_many(["sh", "-c", f"{_STAMP}; sleep 0.1; {_STAMP}"], 20)
    if behind:
        spooler.submit_many(["sleep", "600"], behind)
    (machine.cwd / "go").touch()
    stamps = _stamps(machine, 40)
    return median(start - end for end, start in zip(stamps[1::2], stamps[2::2], strict=False))


def _drain(spooler: Spooler, machine: Machine) -> float:
    return milliseconds(lambda: (spooler.submit_many(["true"], 500), spooler.wait())) / 1000


def _listing(count: int, spooler: Spooler, machine: Machine) -> float | None:
    if count > spooler.most_queued:
        return None
    spooler.submit_many(["sleep", "600"], count + 1)
    return medians({"": spooler.list_all}, 15)[""]


def _idle(setup: Setup) -> Iterator[str]:
    with setup.machine(8) as machine:
        for gpu in range(4):
            machine.occupy(gpu)
        spooler = Gpuvalet(setup, machine, 8)
        spooler.submit(["true"])
        spooler.wait()
        daemon = machine.daemon_pid()
        until(lambda: len(family(daemon)) == 2, "the spawner to leave")
        before_s = cpu_s(family(daemon))
        time.sleep(_IDLE_S)
        yield row("idle daemon and sampler, of a core", (cpu_s(family(daemon)) - before_s) / _IDLE_S * 100, "%", 0.5)
        yield row("idle daemon and sampler, RSS added up", memory_mib(family(daemon), "Rss"), "MiB", 40)


def _growth(setup: Setup) -> Iterator[str]:
    with setup.machine(1) as short, setup.machine(1) as long:
        machines = {"short": short, "long": long}
        gaps = {
            "short": _chain(Gpuvalet(setup, short, 1), short, 500),
            "long": _chain(Gpuvalet(setup, long, 1), long, 50_000),
        }
        costs = {"end to next start": gaps}
        for name, words in _OPERATIONS.items():
            costs[name] = medians(
                {size: partial(_operate, each, words, numbers_from(100)) for size, each in machines.items()}, 20
            )
    for name, cost_ms in costs.items():
        yield row(f"{name}, 50,000 queued", cost_ms["long"], "ms", peers={"with 500 queued": cost_ms["short"]})


def _operate(machine: Machine, words: str, ids: Iterator[int]) -> None:
    call(machine, [machine.command, *words.format(id=next(ids)).split()])


def _json_listing(setup: Setup) -> str:
    with setup.machine(1) as machine:
        Gpuvalet(setup, machine, 1).submit_many(["sleep", "600"], 5001)
        took_ms = medians({"": partial(call, machine, [machine.command, "jobs", "--all", "--json"])}, 15)[""]
    return row("list all as JSON, 5,000 queued", took_ms, "ms", 120)
