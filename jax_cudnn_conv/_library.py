"""Loads the native module and registers its handler with XLA."""

import importlib
from typing import Any

import jax

TARGET = "jax_cudnn_conv"


def _load() -> Any:
    module = importlib.import_module("._native", __package__)
    jax.ffi.register_ffi_type(f"{TARGET}.CallSite", module.handler_state_type(), platform="CUDA")
    jax.ffi.register_ffi_target(TARGET, module.handler_stages(), platform="CUDA")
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


def is_cuda(device: Any) -> bool:
    """JAX calls AMD's GPUs "gpu" as well."""
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
