"""The GPU's memory as the driver sees it, which includes what lies outside XLA's pool."""

import ctypes
import sys

import jax

MIB = 1 << 20


def require_gpu():
    if jax.default_backend() != "gpu":
        sys.exit("this check needs an NVIDIA GPU")
    print(jax.devices()[0].device_kind, flush=True)


def _call(name, *arguments):
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments):
        raise RuntimeError(f"{name} returned {status}")


def free_bytes():
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    ordinal = jax.devices()[0].local_hardware_id
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), ordinal)
    _call("cuCtxSetCurrent", context)
    _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value


def occupy_all_but(bytes_):
    """The memory stays taken until the process ends."""
    size = ctypes.c_size_t(max(free_bytes() - bytes_, 1))
    _call("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), size)
