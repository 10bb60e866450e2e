"""The hardware suite itself: it skips with no GPU, passes on stand-ins, and can fail."""

import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
HERE = Path(__file__).parent


def run_suite(machine, *words, **variables):
    smi = machine.folder / "nvidia-smi"
    smi.write_text(f'#!/bin/sh\nexec {sys.executable} {HERE}/stand_ins/nvidia_smi.py "$@"\n')
    smi.chmod(0o755)
    variables |= {"PATH": f"{machine.folder}:{machine.env['PATH']}", "PYTHONPATH": str(HERE / "stand_ins")}
    words = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", HERE, *words]
    suite = machine.spawn(words, env=variables)
    return suite.communicate()[0], suite.returncode


def test_it_passes_on_stand_ins_and_leaves_others_work_alone(make_machine):
    machine = make_machine(3)
    other = machine.occupy(1, "--mem", 900)
    output, code = run_suite(machine)
    assert code == 0 and "7 passed, 2 skipped" in output and "THE RIG" in output, output
    assert other.poll() is None and [each["pid"] for each in machine.events() if each["gpu"] == 1] == [other.pid]
    assert machine.states() == ["free", "busy", "free"]


def test_it_fails_when_cuda_lands_elsewhere(machine):
    output, code = run_suite(machine, "-k", "cuda_0", MISPLACE="1")
    assert code == 1 and "failed  test_cuda_0" in output


def test_it_skips_with_the_reason_where_there_is_no_driver(machine):
    machine.set("driver", "fault.init=not_loaded")
    output, code = run_suite(machine)
    assert code == 0 and "9 skipped" in output and "no GPU: " in output
