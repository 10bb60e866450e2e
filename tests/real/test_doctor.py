"""`gpu doctor` on the frameworks themselves."""

import json

import pytest

from tests.real.components import venv_with

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]
TORCH = "torch==2.13.0+cpu"


def examine(machine, tools, name):
    done = machine.gpu("doctor", "--json", "--python", tools / "python", expect=1, env={"PATH": "/nowhere"})
    answer = json.loads(done.stdout)
    [facts], [check] = answer["python"]["frameworks"], [each for each in answer["checks"] if each["name"] == name]
    assert (facts["name"], facts["build"], facts["error"], check["status"]) == (name, "cpu", None, "failure")
    return check


def test_a_cpu_only_torch(machine, folder):
    # PyPI's own build is CUDA's, and gigabytes. PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu has this one.
    check = examine(machine, venv_with(TORCH, folder / "torch"), "torch")
    assert "CPU-only" in check["seen"] and "whl/cu130" in check["command"]


def test_jax_with_no_plugin(machine, folder):
    assert "jax[cuda13]" in examine(machine, venv_with("jax", folder / "jax"), "jax")["command"]
