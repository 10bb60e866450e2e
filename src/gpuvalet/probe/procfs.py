"""Single reads of /proc. A process can be hidden, closed to us or gone at any moment; each gives None or nothing."""

import os
from collections.abc import Iterator

MAX_COMMAND_BYTES = 16 * 1024
MAX_ENVIRONMENT_BYTES = 1024 * 1024
_FIRST_READ_BYTES = 16 * 1024  # a larger buffer costs more than the read itself
TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class Stat:
    """The parts of /proc/PID/stat that we use."""

    __slots__ = ("cpu_s", "group", "name", "parent", "pid", "ram_bytes", "start_ticks", "state", "threads")

    def __init__(self, pid: int, data: bytes) -> None:
        head, _, tail = data.rpartition(b") ")  # the name may itself hold ") "
        fields = tail.split()
        self.pid = pid
        self.name = _text(head.partition(b"(")[2])
        self.state = fields[0].decode()
        self.parent, self.group = int(fields[1]), int(fields[2])
        self.cpu_s = (int(fields[11]) + int(fields[12])) / TICKS_PER_S
        self.threads = int(fields[17])
        self.start_ticks = int(fields[19])
        self.ram_bytes = int(fields[21]) * _PAGE_BYTES

    @property
    def has_ended(self) -> bool:
        # A process whose first thread has left reads as a zombie while the others work on.
        return self.state in "ZX" and self.threads <= 1


def read(pid: int | str, name: str, limit: int = 16 * 1024) -> bytes | None:
    try:
        fd = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    except (FileNotFoundError, ProcessLookupError, PermissionError):  # running out of descriptors is not a death
        return None
    try:
        data = os.read(fd, min(limit, _FIRST_READ_BYTES))
        return data + os.read(fd, limit - len(data)) if len(data) == _FIRST_READ_BYTES else data
    except OSError:
        return None
    finally:
        os.close(fd)


def stat(pid: int) -> Stat | None:
    data = read(pid, "stat")
    return Stat(pid, data) if data else None


def every_process() -> Iterator[Stat]:
    for name in os.listdir("/proc"):
        if name.isdigit() and (found := stat(int(name))):
            yield found


def status_field(pid: int, name: str) -> str | None:
    """The first word of a line of /proc/PID/status."""
    words = (read(pid, "status") or b"").partition(f"\n{name}:".encode())[2].split(None, 1)
    return words[0].decode() if words else None


def uid(pid: int) -> int | None:
    real = status_field(pid, "Uid")
    return None if real is None else int(real)


def resource_limits(pid: int) -> list[tuple[int, int]] | None:
    """Soft and hard limits, by RLIMIT number; -1 is none."""
    rows = [line[25:].split()[:2] for line in (read(pid, "limits") or b"").splitlines()[1:]]
    values = [[int(word) if word.isdigit() and int(word) < 1 << 63 else -1 for word in row] for row in rows]
    return [(soft, hard) for soft, hard in values] or None


def argv(pid: int) -> list[str]:
    """The command line. Like `environment`, this blocks while the process is stuck holding its memory map."""
    data = (read(pid, "cmdline", MAX_COMMAND_BYTES) or b"").rstrip(b"\0")
    return _text(data).split("\0") if data else []


def environment(pid: int | str, *names: str) -> dict[str, str]:
    """Those of the named variables that the process had when it started."""
    data = b"\0" + (read(pid, "environ", MAX_ENVIRONMENT_BYTES) or b"")
    values = {}
    for name in names:
        _, found, rest = data.partition(f"\0{name}=".encode())
        if found:
            values[name] = _text(rest.partition(b"\0")[0])
    return values


def has_gpu_open(pid: int) -> bool | None:
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return None
    for descriptor in descriptors:
        try:
            if os.readlink(f"/proc/{pid}/fd/{descriptor}").startswith("/dev/nvidia"):
                return True
        except OSError:
            continue
    return False


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
