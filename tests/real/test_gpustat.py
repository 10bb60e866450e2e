import json
from datetime import datetime

import pytest

from tests.real.components import run, venv_with

pytestmark = pytest.mark.real

CHANGING = {"query_time", "cpu_percent", "cpu_memory_usage"}


@pytest.fixture(scope="module")
def gpustat(folder):
    return venv_with("gpustat", folder / "venv") / "gpustat"


def comparable(value, key=None):
    """Keys in their order, every value's type, and the values that hold still."""
    if isinstance(value, dict):
        return [(name, comparable(member, name)) for name, member in value.items()]
    if isinstance(value, list):
        return [comparable(member) for member in value]
    return type(value), None if key in CHANGING else value


@pytest.mark.parametrize(
    "settings",
    [
        (),
        ("hide_process_memory=1",),
        ("fault.fan=not_supported", "fault.power=not_supported", "fault.codec=not_supported"),
        ("fault.processes=not_supported",),
    ],
    ids=["sound", "no process memory", "missing readings", "no process list"],
)
def test_the_gpustat_format_is_gpustats(gpustat, make_machine, settings):
    machine = make_machine(gpus=3)
    machine.occupy(0, "--mem", 3000, "--util", 60)
    machine.occupy(1, "--mem", 200, "--util", 0, "--graphics")
    machine.set(0, "encoder=12", "decoder=7", *settings)
    theirs = json.loads(run(gpustat, "--json", env=machine.env).stdout)
    ours = json.loads(machine.gpu("--format", "gpustat").stdout)
    assert len(theirs["gpus"][1]["processes"]) == 1
    assert comparable(ours) == comparable(theirs)
    apart = datetime.fromisoformat(ours["query_time"]) - datetime.fromisoformat(theirs["query_time"])
    assert 0 <= apart.total_seconds() < 60
