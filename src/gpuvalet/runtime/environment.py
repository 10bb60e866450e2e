"""What a job finds in its environment because of its grant."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from gpuvalet.model.job import BATCH, Grant, Job
from gpuvalet.model.variables import JOB_ID, JOB_MARKER

_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def cuda_variables(grants: Sequence[Grant]) -> dict[str, str]:
    # Numbers, because launchers call int() on them; a MIG instance has only its UUID.
    names = [str(grant.index) if grant.mig is None else grant.uuid or "" for grant in grants]
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(names)}


def job_environment(job: Job, submitters: Mapping[str, str]) -> dict[str, str]:
    unless_set: dict[str, str] = {}
    if job.request.shares and job.grants:  # or these frameworks take most of the card at once
        unless_set |= {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if job.request.cpus:  # or each library starts a thread for every core of the machine
        unless_set |= dict.fromkeys(_THREAD_COUNTS, str(math.ceil(job.request.cpus)))
    if job.kind == BATCH:  # or `gpu logs -f` stays empty for minutes
        unless_set["PYTHONUNBUFFERED"] = "1"
    return {**unless_set, **submitters, **cuda_variables(job.grants), JOB_ID: str(job.id), JOB_MARKER: job.marker}
