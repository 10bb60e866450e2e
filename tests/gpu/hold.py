"""Allocate MiB on cuda:0 through the driver's own library, print that GPU's UUID, and hold on until ended."""

import ctypes
import signal
import sys
import uuid

cuda = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    if code := getattr(cuda, name)(*arguments):
        sys.exit(f"{name} failed with CUDA error {code}")


device, context, pointer = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
name, size = ctypes.create_string_buffer(16), ctypes.c_size_t(int(sys.argv[1]) << 20)
call("cuInit", 0)
call("cuDeviceGet", ctypes.byref(device), 0)
call("cuDeviceGetUuid", name, device)
call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
call("cuCtxSetCurrent", context)
call("cuMemAlloc_v2", ctypes.byref(pointer), size)
call("cuMemsetD8_v2", pointer, 0, size)
call("cuCtxSynchronize")
print(f"GPU-{uuid.UUID(bytes=name.raw)}", flush=True)
signal.pause()
