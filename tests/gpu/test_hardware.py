"""What only a real GPU can show. It uses free GPUs alone, and ends only what it has started."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.machine import until

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

HOLD = [sys.executable, Path(__file__).with_name("hold.py")]
HELD_MIB, CONTEXT_MIB, SHARE_MIB = 512, 1536, 2048
# Our key, nvidia-smi's field, and by how much two readings a moment apart may differ.
READINGS = [
    ("memory_total_mib", "memory.total", 1),
    ("memory_used_mib", "memory.used", 64),
    ("memory_free_mib", "memory.free", 64),
    ("utilization_pct", "utilization.gpu", 25),
    ("temperature_c", "temperature.gpu", 3),
    ("power_w", "power.draw", 30),
]
# Each takes 128 MiB at a time, at most twice the share, and prints how much it got.
GROW = """
{imports}
held = []
try:
    while len(held) < {pieces}:
        held.append({piece})
except Exception as error:
    assert "memory" in str(error).lower() or "OOM" in str(error) or "RESOURCE_EXHAUSTED" in str(error), error
print(len(held) * 128)
"""
PIECES = {
    "torch": ("import torch", "torch.zeros(32 << 20, device='cuda')"),
    "tensorflow": ("import tensorflow as tf; tf.device('/GPU:0').__enter__()", "tf.random.uniform([32 << 20])"),
    "jax": ("import jax.numpy as jnp", "jnp.full(32 << 20, 1.0 * len(held)).block_until_ready()"),
}


def nvidia_smi(query, *fields):
    if not shutil.which("nvidia-smi"):
        pytest.skip("needs nvidia-smi")
    words = ["nvidia-smi", f"--query-{query}={','.join(fields)}", "--format=csv,noheader,nounits"]
    rows = csv.reader(subprocess.check_output(words, text=True).splitlines(), skipinitialspace=True)
    return [dict(zip(fields, row, strict=True)) for row in rows]


def hold(hardware, *options):
    """The `gpu run`, and the UUID of what CUDA calls cuda:0 in it."""
    run = hardware.start("run", "--no-wait", *options, "--", *HOLD, HELD_MIB)
    uuid = run.stdout.readline().strip()
    assert uuid, run.stderr.read()
    return run, uuid


def own_process(hardware, uuid):
    def listed():
        return next((each for each in hardware.card(uuid)["processes"] if each["job"]), None)

    return until(listed, "the driver to list the job's process (inside a container it may not)")


def test_our_readings_are_nvidia_smis(hardware):
    def differences():
        theirs = nvidia_smi("gpu", "index", "uuid", "name", *(field for _, field, _ in READINGS))
        ours = hardware.json()["gpus"]
        names = [(str(card["index"]), card["uuid"], card["name"]) for card in ours]
        assert names == [(row["index"], row["uuid"], row["name"]) for row in theirs]
        return {
            (card["index"], key): (card[key], row[field])
            for card, row in zip(ours, theirs, strict=True)
            for key, field, slack in READINGS
            if row[field][0].isdigit() and (card[key] is None or abs(card[key] - float(row[field])) > slack)
        }

    tries = [differences() for _ in range(5)]  # a card that is at work changes between two looks
    assert not {place: values for place, values in tries[0].items() if all(place in each for each in tries)}


def test_cuda_0_is_the_gpu_that_was_granted(hardware, card):
    for each in hardware.free:
        run, uuid = hold(hardware, "--gpu-ids", each["index"])
        assert uuid == each["uuid"]
        run.terminate()


def test_jobs_are_placed_on_different_gpus_until_none_is_left(hardware, card):
    assert sorted(hold(hardware)[1] for _ in hardware.free) == sorted(each["uuid"] for each in hardware.free)
    hardware.gpu("run", "--no-wait", "--", "true", expect=1)


def test_a_process_is_listed_with_its_job_and_its_memory(hardware, card):
    process = own_process(hardware, hold(hardware, "--gpu-ids", card["index"])[1])
    [row] = [row for row in nvidia_smi("compute-apps", "pid", "used_memory") if row["pid"] == str(process["pid"])]
    if not row["used_memory"].isdigit():
        pytest.skip("this driver gives no memory for each process")
    assert HELD_MIB <= process["memory_mib"] <= HELD_MIB + CONTEXT_MIB
    assert abs(process["memory_mib"] - int(row["used_memory"])) <= 2


def test_memory_returns_after_a_kill(hardware, card):
    run, uuid = hold(hardware, "--gpu-ids", card["index"])
    process = own_process(hardware, uuid)
    assert hardware.card(uuid)["memory_used_mib"] >= card["memory_used_mib"] + HELD_MIB * 0.9
    hardware.gpu("kill", "--yes", "--force", process["pid"])
    assert run.wait(30)
    until(lambda: hardware.card(uuid)["state"] == "free", "the GPU to be free")
    assert card["unified_memory"] or hardware.card(uuid)["memory_used_mib"] <= card["memory_used_mib"] + 64


def test_a_real_oom_is_diagnosed(hardware, card, python_with):
    if card["unified_memory"]:
        pytest.skip("its memory is the host's")
    code = f"import torch; torch.zeros({card['memory_total_mib']} << 19, device='cuda')"
    job = hardware.gpu(
        "submit", "--no-wait", "--gpu-ids", card["index"], "--", python_with("torch"), "-c", code
    ).strip()
    hardware.gpu("wait", job, expect=1)
    assert [finding["code"] for finding in hardware.json("why", job)["findings"]] == ["oom_too_big"]


@pytest.mark.parametrize("framework", PIECES)
def test_a_memory_cap_holds(hardware, card, python_with, framework):
    imports, piece = PIECES[framework]
    code = GROW.format(imports=imports, piece=piece, pieces=2 * SHARE_MIB // 128)
    words = ["run", "--no-wait", "--gpu-ids", card["index"], "--mem", f"{SHARE_MIB}M"]
    got_mib = int(hardware.gpu(*words, "--", python_with(framework), "-c", code).split()[-1])
    assert SHARE_MIB / 4 <= got_mib < SHARE_MIB
