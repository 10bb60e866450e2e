"""Is a GPU taken, and by what? Status and placement both ask here, so they never disagree."""

from __future__ import annotations

from collections.abc import Sequence

from gpuvalet.model.commands import base_name
from gpuvalet.model.snapshot import COMPUTE_AND_GRAPHICS, GRAPHICS, Gpu, Process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuvalet.model.job import Grant

FREE, IDLE, BUSY, RESERVED, UNKNOWN = "free", "idle", "busy", "reserved", "unknown"

# An empty card shows a few MiB, and the smallest CUDA context takes about 300.
_STRAY_MIB = 256
_DRIVER_RESERVE_MIB = 768
# A desktop uses memory beyond what is listed for its processes, and keeps the card slightly busy.
_DESKTOP_EXTRA_MIB = 2560
_DESKTOP_UTILIZATION_PCT = 5

# These open a compute context too, to decode video or draw.
_DESKTOP_PROGRAMS = (
    "xorg", "xwayland", "gnome-", "kwin", "plasmashell", "mutter", "cosmic-", "hyprland", "nautilus", "ptyxis",
    "xdg-desktop-portal", "snapd-desktop", "chrome", "chromium", "firefox", "brave", "msedge", "steamwebhelper",
)  # fmt: skip
_MPS_SERVER = "nvidia-cuda-mps"


def is_desktop(process: Process) -> bool:
    if process.kind != COMPUTE_AND_GRAPHICS:
        return process.kind == GRAPHICS
    is_electron = any("--type=gpu-process" in word for word in process.argv)
    return is_electron or _program(process).startswith(_DESKTOP_PROGRAMS) or _program(process).endswith(".exe")


def is_infrastructure(process: Process) -> bool:
    """The MPS server is no work of anybody's: it only waits for clients."""
    return is_desktop(process) or _program(process).startswith(_MPS_SERVER)


def holders(gpu: Gpu) -> list[Process]:
    """The processes that make a GPU taken."""
    return [process for process in gpu.processes or () if not is_infrastructure(process)]


def has_desktop(gpu: Gpu) -> bool:
    return gpu.display_active or any(map(is_desktop, gpu.processes or ()))


def unexplained_mib(gpu: Gpu) -> int:
    """Used memory that no process accounts for, when it is more than the driver and a desktop explain; else 0."""
    if gpu.memory_used_mib is None or gpu.unified_memory:
        return 0
    processes = gpu.processes or ()
    rest = gpu.memory_used_mib - sum(process.memory_mib or 0 for process in processes)
    allowance = _STRAY_MIB + (_DRIVER_RESERVE_MIB if gpu.reserve_in_used else 0)
    if has_desktop(gpu):
        # In proportion: a server's Xorg, with 4 MiB on every card, explains next to nothing.
        sizes = [process.memory_mib for process in processes if is_desktop(process)]
        known = sum(size or 0 for size in sizes)
        allowance += min(3 * known, _DESKTOP_EXTRA_MIB) if sizes and None not in sizes else _DESKTOP_EXTRA_MIB
    return rest if rest > allowance else 0


def is_taken(gpu: Gpu) -> bool:
    return bool(holders(gpu) or unexplained_mib(gpu))


def state_of(gpu: Gpu, grants: Sequence[Grant] = ()) -> str:
    if gpu.failure:
        return UNKNOWN
    if gpu.instances:
        states = {state_of(instance, grants) for instance in gpu.instances}
        if states & {BUSY, IDLE}:  # the driver does not measure the load of an instance
            return BUSY
        return next(state for state in (RESERVED, UNKNOWN, FREE) if state in states)
    resting_pct = _DESKTOP_UTILIZATION_PCT if has_desktop(gpu) else 0
    if is_taken(gpu):
        return IDLE if gpu.utilization_pct is not None and gpu.utilization_pct <= resting_pct else BUSY
    if gpu.memory_used_mib is None:
        return BUSY if (gpu.utilization_pct or 0) > resting_pct else UNKNOWN
    return RESERVED if any(grant.is_on(gpu) for grant in grants) else FREE


def _program(process: Process) -> str:
    return base_name(process.argv[0]).lower() if process.argv else ""
