"""What an adopted process is granted: what it has already."""

from collections.abc import Sequence

from gpuvalet.model.config import Config
from gpuvalet.model.job import Grant, Job, Request
from gpuvalet.model.process_id import ProcessId
from gpuvalet.model.reason import Reason
from gpuvalet.model.snapshot import Process, Snapshot
from gpuvalet.model.units import format_memory
from gpuvalet.policy.board import Board
from gpuvalet.policy.occupancy import holders


def grants_for(
    root: ProcessId, request: Request, snapshot: Snapshot, running: Sequence[Job]
) -> tuple[Grant, ...] | Reason:
    """The GPUs that it or its children are on, and those that the request names: whole where it is alone there."""

    def is_own(process: Process) -> bool:
        return (root.pid, root.start_ticks) in process.lineage

    grants = []
    for room in Board.of(snapshot, Config(), running, ()).rooms:
        device = room.device
        own = [process for process in device.processes or () if is_own(process)]
        if not own and not any(map(device.is_called, request.gpu_ids)):
            continue
        if whole := next((job for job, grant in room.tenants if grant.memory_mib is None), None):
            return Reason(
                "no_room", f"{device.label} is granted to {whole.title}.", "Adopt it once that job has ended."
            )
        used_mib = sum(process.memory_mib or 0 for process in own)
        claim_mib = room.need_mib(request)
        if claim_mib is None and (room.tenants or not all(map(is_own, holders(device)))):
            if not used_mib:
                return Reason("no_room", f"{device.label} is in use by others.", "Say what it needs with --mem.")
            claim_mib = used_mib
        if claim_mib is not None and claim_mib - used_mib > max(room.available_mib, 0):
            most = format_memory(used_mib + max(room.available_mib, 0))
            return Reason("no_room", f"{device.label} has only {most} for it.", "Ask for less.")
        grants.append(Grant.of(device, claim_mib))
    if not grants:
        text = f"process {root.pid} is on no GPU{'' if not request.gpu_ids else ', and none has that name'}."
        return snapshot.failure or Reason(
            "no_gpu", text, "Name the one that it will use with --gpu-ids, or pass --gpus 0."
        )
    return tuple(grants)
