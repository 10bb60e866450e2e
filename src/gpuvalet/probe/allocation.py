"""The GPUs of the Slurm allocation that this process is in."""

from __future__ import annotations

import os

from gpuvalet.model.variables import JOB_MARKER


def allocated_gpus() -> list[str] | None:
    """By the whole machine's numbers; None outside an allocation."""
    variables = os.environ
    if not variables.get("SLURM_JOB_ID"):
        return None
    # Inside a job of ours, that variable has been narrowed.
    visible = "" if JOB_MARKER in variables else variables.get("CUDA_VISIBLE_DEVICES", "")
    listed = variables.get("SLURM_STEP_GPUS") or variables.get("SLURM_JOB_GPUS")
    if not listed or "MIG-" in visible:
        listed = visible if variables.get("SLURMD_NODENAME") else ""  # the shell of salloc is on no node
    return [name for name in listed.split(",") if name.isdecimal() or name.startswith(("GPU-", "MIG-"))]


def is_fenced() -> bool:
    """Whether the other GPUs are hidden from here, as by ConstrainDevices. Ours then count from 0."""
    cards = [name for name in os.listdir("/dev") if name.startswith("nvidia") and name[6:].isdecimal()]
    return not all(os.access(f"/dev/{name}", os.R_OK) for name in cards)


def numbers_here(names: list[str]) -> list[str]:
    """What this process and its children call the allocation's GPUs."""
    if not is_fenced() or not all(map(str.isdecimal, names)):
        return names
    return [str(sorted(names, key=int).index(name)) for name in names]


def for_daemon(*, is_inside: bool) -> list[str] | None:
    """The allocation's GPUs as a daemon inside or outside it calls them."""
    names = allocated_gpus()
    return numbers_here(names) if names and is_inside else names
