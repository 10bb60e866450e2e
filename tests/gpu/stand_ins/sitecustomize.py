"""libcuda on the rig, so that the suite's own logic can be tested. With MISPLACE it takes the first GPU."""

import ctypes
import os
import runpy
import uuid
from pathlib import Path


def worker():
    rig = Path(os.environ["NVML_RIG"])
    names = runpy.run_path(str(rig.parent / "train.py"))
    if os.environ.get("MISPLACE"):
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    made = names["Worker"](rig, "compute")
    made.choose(0)
    return made, names["state"](rig, made.gpu)


class Cuda:
    def __init__(self):
        self._worker, self._facts = worker()

    def cuDeviceGetUuid(self, name, _):
        name.raw = uuid.UUID(self._facts["uuid"].removeprefix("GPU-")).bytes

    def cuMemAlloc_v2(self, _, size):
        self._worker.claim(0, 300 + (size.value >> 20), 0)

    def __getattr__(self, _):
        return lambda *_: 0


class Library(ctypes.CDLL):
    def __new__(cls, name, *_, **__):
        return Cuda() if name == "libcuda.so.1" else super().__new__(cls)


ctypes.CDLL = Library
