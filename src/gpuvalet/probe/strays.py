"""Find the processes that have a GPU open and that the driver does not list."""

from __future__ import annotations

import glob
import re
from collections.abc import Collection, Iterator, Sequence

from gpuvalet.model.commands import summarize
from gpuvalet.model.holder import Stray
from gpuvalet.model.secrets import mask
from gpuvalet.model.snapshot import Gpu, Process
from gpuvalet.probe import host, procfs

_DEVICE = re.compile(r"/dev/nvidia(\d{1,3})(?: \(deleted\))?$")  # under a chroot, the path has its folder in front
_MOST_DESCRIPTORS = 4096
# These open the devices to look or to serve, and hold no memory.
_MONITORS = (
    "gpuvalet", "nvidia-", "nv-", "dcgm", "nvtop", "nvitop", "gpustat", "btop", "glances", "netdata", "telegraf",
)  # fmt: skip


def scan(gpus: Sequence[Gpu], listed: Collection[int]) -> Iterator[Stray | None]:
    """Yields once for every process, so that a loop can attend to other things in between."""
    by_minor = _indices_by_minor(gpus)
    for stat in procfs.every_process():
        is_known = stat.pid in listed or stat.name == "gpu" or stat.name.startswith(_MONITORS)
        opened = () if is_known else tuple(sorted({by_minor[each] for each in _minors(stat.pid) if each in by_minor}))
        lineage = _lineage(stat) if opened else []
        # The workers of a listed process end with it.
        if not lineage or (stat.is_fork and stat.parent in listed and not _has_ended(stat.parent)):
            yield None
            continue
        uid = procfs.uid(stat.pid)
        argv = mask((stat.state != "D" and procfs.argv(stat.pid)) or [stat.name])  # in D, that read could block
        process = Process(
            stat.pid,
            user=None if uid is None else host.user_name(uid),
            uid=uid,
            argv=argv,
            command=summarize(argv),
            lineage=tuple((member.pid, member.start_ticks) for member in lineage),
            cpu_s=stat.cpu_s + stat.reaped_cpu_s,
            io_bytes=None if stat.state == "D" else procfs.io_bytes(stat.pid),
        )
        yield Stray(process, opened, stat.group, _is_orphan(lineage))


def _is_orphan(lineage: list[procfs.Stat]) -> bool:
    """A worker whose parent has died. What a shell or systemd starts leads a process group, and so is never one."""
    stat = lineage[0]
    if stat.group == stat.pid or len(lineage) < 2 or _minors(stat.parent):
        return False
    if stat.is_fork:  # its parent ran the same program
        return stat.parent == 1 or lineage[1].name != stat.name
    # Where the driver's PIDs are another namespace's, every process looks unlisted.
    return stat.parent == 1 and _has_ended(stat.group) and not host.driver_pids_may_be_foreign()


def _has_ended(pid: int) -> bool:
    stat = procfs.stat(pid)
    return stat is None or stat.has_ended


def _minors(pid: int) -> set[int]:
    return {
        int(match[1]) for path in procfs.open_files(pid, _MOST_DESCRIPTORS) or () if (match := _DEVICE.search(path))
    }


def _lineage(stat: procfs.Stat) -> list[procfs.Stat]:
    lineage = [stat]
    while len(lineage) < 128 and lineage[-1].parent > 0 and (parent := procfs.stat(lineage[-1].parent)):
        lineage.append(parent)
    return lineage


def _indices_by_minor(gpus: Sequence[Gpu]) -> dict[int, int]:
    """The N of /dev/nvidiaN need not be the GPU's number. Where the driver does not say, it is taken to be."""
    by_uuid, found = {gpu.uuid: gpu.index for gpu in gpus}, {}
    # These files are read under the driver's locks, so they are left alone while it has trouble.
    for path in () if any(gpu.failure for gpu in gpus) else glob.glob("/proc/driver/nvidia/gpus/*/information"):
        try:
            with open(path, errors="replace") as file:
                facts = {name: value.strip() for name, _, value in (line.partition(":") for line in file)}
            found[int(facts["Device Minor"])] = by_uuid[facts["GPU UUID"]]
        except (OSError, KeyError, ValueError):
            continue
    return found or {gpu.index: gpu.index for gpu in gpus}
