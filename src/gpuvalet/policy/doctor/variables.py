"""The variables by which CUDA picks and numbers the GPUs."""

from gpuvalet.model.check import FAILURE, NOT_APPLICABLE, OK, WARNING, Check
from gpuvalet.model.snapshot import Gpu, Snapshot
from gpuvalet.model.units import listed, plural
from gpuvalet.policy.doctor.gpus import UNREAD

_UNSET = "unset CUDA_VISIBLE_DEVICES"
_MEANT_AS_NONE = ("", "-1", "NoDevFiles")  # the last is Slurm's


def visible(snapshot: Snapshot, text: str | None) -> tuple[list[Gpu], str | None]:
    """The devices that CUDA keeps, and what is wrong with the entry at which it stops."""
    if text is None:
        return list(snapshot.gpus), None
    everything = [part for gpu in snapshot.gpus for part in (gpu, *(gpu.instances or ()))]
    found: list[Gpu] = []
    for name in map(str.strip, text.removesuffix(",").split(",")):
        matches = [part for part in everything if 0 < len(name) < 100 and name.isascii() and part.is_called(name)]
        if len(matches) != 1:
            return found, f"{name!r} names {'several GPUs' if matches else 'no GPU here'}"
        if matches[0] in found:
            return [], f"it names {matches[0].label} twice"
        found += matches
    return found, None


def visible_devices(snapshot: Snapshot, text: str | None) -> Check:
    name, setting = "visible_devices", f"CUDA_VISIBLE_DEVICES={text}"
    if text is None:
        return Check(name, OK, "CUDA_VISIBLE_DEVICES is not set, so it hides nothing.")
    if text.strip() in _MEANT_AS_NONE:
        return Check(name, WARNING, f"{setting} hides every GPU.", "Unless that is meant:", _UNSET)
    if not snapshot.gpus:
        return Check(name, NOT_APPLICABLE, f"{setting}, and {UNREAD}")
    found, flaw = visible(snapshot, text)
    mapping = listed(f"cuda:{ordinal} is {gpu.label}" for ordinal, gpu in enumerate(found)) if found else ""
    if not flaw:
        return Check(name, OK, f"{setting}: {mapping}.")
    fix = f"This machine has {plural(len(snapshot.gpus), 'GPU')}, counted from 0. Let `gpu run` set it, and:"
    if found:
        return Check(name, WARNING, f"{setting}: {flaw}, so CUDA ignores the rest; {mapping}.", fix, _UNSET)
    return Check(name, FAILURE, f"{setting}: {flaw}, so programs see no GPU.", fix, _UNSET)


def device_order(snapshot: Snapshot, order: str | None) -> Check:
    name, export = "device_order", "export CUDA_DEVICE_ORDER=PCI_BUS_ID"
    models = list(dict.fromkeys(gpu.name for gpu in snapshot.gpus if gpu.name))
    if order == "PCI_BUS_ID":
        return Check(name, OK, "CUDA counts the GPUs as nvidia-smi does.")
    if order and order != "FASTEST_FIRST":
        return Check(name, WARNING, f"CUDA_DEVICE_ORDER={order} is no order that CUDA knows.", "Correct it:", export)
    if len(models) < 2:
        return Check(name, NOT_APPLICABLE, "the cards are alike." if models else UNREAD)
    seen = f"the cards differ ({listed(models)}) and CUDA counts the fastest first, so cuda:0 need not be GPU 0."
    return Check(name, WARNING, seen, "`gpu run` sets CUDA_DEVICE_ORDER; for the rest, put in your profile:", export)
