"""Which job does a process belong to?"""

from collections.abc import Sequence
from dataclasses import replace

from gpuvalet.model.job import RUNNING, Job
from gpuvalet.model.snapshot import Gpu, Process, Snapshot


def attribute(snapshot: Snapshot, jobs: Sequence[Job]) -> Snapshot:
    """The snapshot with `job` set on every process of a running job."""
    running = [job for job in jobs if job.state == RUNNING]
    if not running:
        return snapshot
    by_root = {(root.pid, root.start_ticks): job.id for job in running for root in (job.keeper, job.leader) if root}
    by_marker = {job.marker: job.id for job in running if job.token}

    def process_with_job(process: Process) -> Process:
        # The nearest root wins. The marker finds those who lost their line when the keeper was killed.
        found = next((by_root[member] for member in process.lineage if member in by_root), None)
        job = found or by_marker.get(process.job_marker or "")
        return replace(process, job=job) if job else process

    def gpu_with_jobs(gpu: Gpu) -> Gpu:
        return replace(
            gpu,
            processes=gpu.processes and tuple(map(process_with_job, gpu.processes)),
            instances=gpu.instances and tuple(map(gpu_with_jobs, gpu.instances)),
        )

    return replace(snapshot, gpus=tuple(map(gpu_with_jobs, snapshot.gpus)))
