"""Has this process started CUDA? Nothing is imported or loaded to find out, so asking never starts it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

_SUCCESS, _NO_DEVICE = 0, 100
_SIGNS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "PyTorch": ("torch.cuda", lambda cuda: cuda.is_initialized()),
    "JAX": ("jax._src.xla_bridge", lambda bridge: {"cuda", "gpu"} & set(bridge._backends)),
    "TensorFlow": (
        "tensorflow.python.eager.context",
        lambda eager: any(device.device_type == "GPU" for device in eager._context._physical_devices),
    ),
}


def started_by() -> str | None:
    for name, (module, has_started) in _SIGNS.items():
        with contextlib.suppress(Exception):  # it is not imported, has looked at no device, or is another release
            if has_started(sys.modules[module]):
                return name
    if not _driver_is_initialised():
        return None
    # As after torch.cuda.is_available(), which leaves no sign in PyTorch, or any use of CuPy.
    suspects = {"torch": "PyTorch", "tensorflow": "TensorFlow", "jax": "JAX", "cupy": "CuPy"}
    return " or ".join(name for module, name in suspects.items() if module in sys.modules) or "a library"


def _driver_is_initialised() -> bool:
    """Importing a framework loads libcuda, which is harmless: until cuInit, this call only returns an error."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY)
        return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) in (_SUCCESS, _NO_DEVICE)
    except (OSError, AttributeError):
        return False
