"""Say why NVML did not start, and what mends it."""

import os
import re

from gpuvalet.model.errors import Failure

_NO_PERMISSION, _NOT_LOADED, _NO_LIBRARY, _MISMATCH = 4, 9, 12, 18  # nvmlReturn_t


def explain(code: int | None, cause: str) -> Failure:
    in_container = os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv")
    if code == _NO_LIBRARY:
        fix = "Start this container with `--gpus all`" if in_container else "Install the NVIDIA driver"
        return Failure(
            "no NVIDIA driver found: libnvidia-ml.so.1 cannot be loaded.",
            f"{fix}, or try gpuvalet on simulated GPUs with `gpu demo`.",
        )
    if code == _NOT_LOADED:
        return Failure(
            "the NVIDIA driver is installed, but its kernel module is not loaded.",
            "Run `sudo modprobe nvidia`; after a kernel update, reinstall the driver and reboot.",
        )
    if code == _MISMATCH:
        loaded = _module_version()
        return Failure(
            f"driver/library version mismatch: the loaded kernel module{f' ({loaded})' if loaded else ''} "
            "is not the version of the NVIDIA library, as happens after a driver upgrade.",
            "Reboot, or stop everything that uses the GPUs and reload the nvidia modules.",
        )
    if code == _NO_PERMISSION:
        return Failure(
            "no permission to use the NVIDIA driver.",
            "Check `ls -l /dev/nvidia*`; you may need to join the group that owns those files.",
        )
    return Failure(
        f"the NVIDIA driver cannot be read: {cause}.",
        "Restart this container; it may have lost its GPUs." if in_container else "See `sudo dmesg | grep NVRM`.",
    )


def _module_version() -> str | None:
    try:
        with open("/proc/driver/nvidia/version", errors="replace") as file:
            found = re.search(r"\b\d{3,}\.\d+(?:\.\d+)?\b", file.readline())
    except OSError:
        return None
    return found[0] if found else None
