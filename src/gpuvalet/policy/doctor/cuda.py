"""Which builds a driver and a card can run, by NVIDIA's "CUDA Compatibility" guide."""

import re
from collections.abc import Sequence

from gpuvalet.model.snapshot import Snapshot

NATIVE, BY_PTX, NOT_AT_ALL = "native", "ptx", "no"
FIRST_DRIVERS = {11: 450, 12: 525, 13: 580}  # for each major version of CUDA
_OLDEST_CARDS = {11: (3, 5), 12: (5, 0), 13: (7, 5)}

Version = tuple[int, ...]


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def driver_cuda(snapshot: Snapshot) -> Version | None:
    return next((gpu.health.cuda for gpu in snapshot.gpus if gpu.health and gpu.health.cuda), None)


def driver_runs(driver: Version, build: Version) -> bool:
    """From CUDA 11 on, a driver runs the later minor versions of its own major one."""
    return driver >= build or (driver[0] == build[0] >= 11)


def card_runs(capability: Version, architectures: Sequence[str], cuda: Version | None) -> str:
    """Machine code runs on later cards of its own major version; PTX is compiled by the driver for any later card."""
    found = [match for name in architectures if (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name))]
    if not found:  # it compiles for the card that it finds, or does not say
        is_dropped = cuda and cuda[0] >= 11 and capability < _OLDEST_CARDS[min(cuda[0], max(_OLDEST_CARDS))]
        return NOT_AT_ALL if is_dropped else NATIVE
    kinds = set()
    for kind, major, minor, suffix in (match.groups() for match in found):
        built = int(major), int(minor)
        needs_family = kind == "sm" or suffix == "f"
        if capability == built or (
            suffix != "a" and capability > built and not (needs_family and capability[0] > built[0])
        ):
            kinds.add(kind)
    return NATIVE if "sm" in kinds else BY_PTX if kinds else NOT_AT_ALL


def best_cuda(driver: Version | None, capabilities: Sequence[Version]) -> Version:
    """Of those that frameworks publish builds for, the one to install here."""
    if driver and driver < (12, 0):
        return 11, 8
    if any(capability < _OLDEST_CARDS[13] for capability in capabilities):
        return 12, 6
    if driver and driver >= (13, 0):
        return 13, 0
    return (12, 8) if any(capability >= (10, 0) for capability in capabilities) else (12, 6)
