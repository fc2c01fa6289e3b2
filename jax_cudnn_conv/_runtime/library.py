"""Loads the native module and registers its handlers with XLA."""

import importlib
import os
import signal
from typing import Any

import jax

_PACKAGE = "jax_cudnn_conv"


def _load() -> Any:
    module = importlib.import_module("._native", _PACKAGE)
    jax.ffi.register_ffi_type(f"{_PACKAGE}.CallSite", module.handler_state_type(), platform="CUDA")
    for target, stages in module.handlers().items():
        jax.ffi.register_ffi_target(target, stages, platform="CUDA")
    return module


# Registered on import, because an exported program can run without ever being lowered here. A
# failure waits until CUDA needs the module, since other platforms work without it.
_module, _failure = None, None
try:
    _module = _load()
except ImportError as error:
    _failure = error


def native() -> Any:
    """The native module. Raises, with the loader's reason, if it did not load."""
    if _module is None:
        raise RuntimeError(
            f"jax_cudnn_conv cannot run on CUDA, because its native library failed to load: "
            f"{_failure}\nReinstall the package. If Python was started in a source checkout, the "
            f"checkout hides the installed package: install it with `pip install -e .`."
        ) from _failure
    return _module


def set_default_cache_dir(path: str | None) -> None:
    """For the programs that are compiled or loaded from now on, unless they name another."""
    if _module is not None:
        _module.set_cache_dir("", os.fsencode(path or ""))


def watch_for_interruption() -> None:
    """Tells the tuner what Ctrl-C does in this process now, as its threads cannot ask."""
    if _module is not None:
        _module.set_interruptible(signal.getsignal(signal.SIGINT) is signal.default_int_handler)


watch_for_interruption()


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """What `jax.export.export` needs as its `disabled_checks` to accept our custom call.

    The process that runs the program must import `jax_cudnn_conv`, in this release or a later one.

    Example:
      >>> x, w = jnp.ones((2, 8, 8, 16)), jnp.ones((3, 3, 16, 32))
      >>> conv, checks = jax.jit(cudnn_conv2d), export_checks()
      >>> jax.export.export(conv, platforms=["cuda"], disabled_checks=checks)(x, w).platforms
      ('cuda',)
    """
    return tuple(
        map(jax.export.DisabledSafetyCheck.custom_call, _module.handlers() if _module else ())
    )


def default_device() -> Any:
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def is_cuda(device: Any) -> bool:
    """JAX calls AMD's GPUs "gpu" as well."""
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


def compute_capability(device: Any = None) -> int | None:
    """That of the device or the default one, such as 90 for an H100. None if it is no NVIDIA
    GPU."""
    if not is_cuda(device := device or default_device()):
        return None
    real = round(10 * float(device.compute_capability))
    return min(real, native().pretended_capability() or real)
