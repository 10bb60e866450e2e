"""Python programs that use the API on the rig."""

import textwrap

PRELUDE = """
import os, subprocess, sys, time
from pathlib import Path
import gpuvalet

def allocate(mib, ordinal=0):
    sys.path.append(os.environ["HOME"])
    from train import Worker
    global worker
    if "worker" not in globals():
        worker = Worker(Path(os.environ["NVML_RIG"]), "compute")
        worker.choose(ordinal)
    worker.claim(ordinal, mib, 50)

def say(*words):
    print(*words, flush=True)

def forbid(event, arguments):
    assert event not in ("os.fork", "os.forkpty", "os.chdir") or "may_fork" in globals(), event
sys.addaudithook(forbid)
"""


def source(code):
    return PRELUDE + textwrap.dedent(code)


def start(machine, code, **options):
    """It reads `input()` from the test."""
    return machine.spawn([machine.python, "-c", source(code)], stdin=-1, **options)


def line(program):
    said = program.stdout.readline()
    assert said, program.stderr.read()
    return said.strip()


def go_on(program):
    program.stdin.write("\n")
    program.stdin.flush()


def output(machine, code, **options):
    """Its lines. The API itself prints nothing."""
    program = start(machine, code, **options)
    out, err = program.communicate(timeout=60)
    assert (program.returncode, err) == (0, ""), out + err
    return out.splitlines()
