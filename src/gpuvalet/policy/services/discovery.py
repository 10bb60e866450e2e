"""Which of the things that hold GPU memory could be declared as services?"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from gpuvalet.model.service import COMMANDS, COMPOSE, SYSTEMD
from gpuvalet.model.snapshot import Process, Snapshot
from gpuvalet.policy.occupancy import holders

# People's own work runs under these, and a stop would end all of it.
_HOST_UNITS = (
    r"(gpuvalet|jupyter.*|.*-singleuser|sshd?|sshd?-.*|dropbear|tailscaled|teleport|crond?|cronie|anacron|atd|slurm.*"
    r"|.*getty|gdm3?|sddm|lightdm|xrdp.*|.*vnc.*|code-server|code-tunnel|coder|rstudio-server|ttyd|tmux.*|screen"
    r"|rc-local|docker|containerd|kubelet|k3s.*|dbus.*|app-.*|gnome-.*|org\.gnome\..*|plasma-.*)(@.*)?\.service"
)
_HEALTH_PATHS = {
    "vllm": "/health",
    "sglang": "/health",
    "llama-server": "/health",
    "text-generation": "/health",
    "text-embeddings": "/health",
    "label-studio": "/health",
    "label_studio": "/health",
    "tritonserver": "/v2/health/ready",
    "ollama": "/api/version",
    "comfy": "/system_stats",
}
_NAME_CHARS = 56


@dataclass
class Candidate:
    """A container, a Compose service or a unit; with COMMANDS, like processes that nothing is known to manage."""

    manager: str
    target: str | None
    owner: str | None  # when it is run by a user's own manager or engine, or by none
    name: str = ""
    processes: list[Process] = field(default_factory=list)
    memory_mib: dict[str, int | None] = field(default_factory=dict)  # by the GPU's name in the configuration
    user: str | None = None  # as it is to be declared
    ready: str | None = None
    caveat: str | None = None
    is_usable: bool = True  # whether its declaration would work as it stands


def candidates(
    snapshot: Snapshot, engines: Mapping[int, str], own_unit: str | None, taken: Collection[str]
) -> list[Candidate]:
    """`engines` names the engine of each PID whose container could be stopped. `taken` are names in use."""
    found: dict[tuple[str, str | None, str | None], Candidate] = {}
    for device in snapshot.devices:
        place = device.uuid if device.mig is not None and device.uuid else str(device.index)
        for process in filter(_is_unclaimed, holders(device)):
            manager, target = _managed_as(process, engines, own_unit)
            owner = process.user if manager == COMMANDS or process.is_users_own else None
            candidate = found.setdefault((manager, target or process.command, owner), Candidate(manager, target, owner))
            candidate.processes.append(process)
            before = candidate.memory_mib.get(place, 0)
            candidate.memory_mib[place] = (
                None if before is None or process.memory_mib is None else before + process.memory_mib
            )
    ordered, names = sorted(found.values(), key=lambda each: each.manager == COMMANDS), set(taken)
    for candidate in ordered:
        candidate.name = _free_name(candidate, names)
        names.add(candidate.name)
    return ordered


def health_path(description: str) -> str | None:
    """Where the server that is so described says whether it is ready, if it is a well-known one."""
    return next((path for word, path in _HEALTH_PATHS.items() if word in description.lower()), None)


def _is_unclaimed(process: Process) -> bool:
    is_kernel = process.notebook or any("ipykernel" in word for word in process.argv)
    return not (process.hidden or process.job or process.job_marker or process.service or is_kernel)


def _managed_as(process: Process, engines: Mapping[int, str], own_unit: str | None) -> tuple[str, str | None]:
    if process.pid in engines:
        return (COMPOSE, process.compose) if process.compose else (engines[process.pid], process.container)
    if process.unit and process.unit != own_unit and not re.fullmatch(_HOST_UNITS, process.unit):
        return SYSTEMD, process.unit
    return COMMANDS, None


def _free_name(candidate: Candidate, taken: Collection[str]) -> str:
    known_as = candidate.target or (candidate.processes[0].command or "").partition(" ")[0].removesuffix(".py")
    short = known_as.rpartition("/")[2].removesuffix(".service")
    stem = re.sub(r"\W+", "-", short, flags=re.ASCII).strip("-")[:_NAME_CHARS] or "service"
    return next(name for name in (stem, *(f"{stem}-{n}" for n in range(2, len(taken) + 3))) if name not in taken)
