"""Makes a call of the native handler, for any operation. ffi/runtime/request.cc reads it."""

import hashlib
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .library import default_device, is_cuda, native, watch_for_interruption
from .options import Options, process_options
from .progress import show_tuning

VECTOR_BYTES = 16  # Engines want tensors to start at a multiple, and fast ones want channels so.

Attributes = dict[str, Any]


def cache_token(options: Options) -> str:
    """Tells the native module of the cache's directory, and returns the name that it goes by.

    The process's own has none, so that every machine lowers the same program.
    """
    if options.cache_dir == process_options().cache_dir:
        return ""
    path = os.fsencode(options.cache_dir or "")
    token = hashlib.sha256(path).hexdigest()[:16]
    native().set_cache_dir(token, path)
    return token


def policy(options: Options, engine: str, workspace_bytes: int) -> Attributes:
    """The attributes that every operation has."""
    return {
        "autotune": int(options.autotune),
        "deterministic": int(options.deterministic),
        "engine": engine,
        "workspace_bytes": workspace_bytes,
        "cache": cache_token(options),
    }


def encode(value: Any) -> Any:
    if isinstance(value, str):
        return value
    return np.asarray(value, np.float32 if isinstance(value, float) else np.int64)[()]


def call(
    target: str,
    attributes: Attributes,
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    workspace_bytes: int,
    aliases: dict[int, int] | None = None,
) -> list[jax.Array]:
    """XLA plans the workspace, as one more result. `aliases` go from operands to results."""
    native().check_call(target, attributes)  # So that it is refused before any compiling.
    if is_cuda(device := default_device()):
        native().anticipate(target, device.local_hardware_id, attributes)
        show_tuning()
    watch_for_interruption()
    workspace = jax.ShapeDtypeStruct((workspace_bytes,), np.uint8)
    encoded = {name: encode(value) for name, value in attributes.items()}
    return list(
        jax.ffi.ffi_call(target, (*results, workspace), input_output_aliases=aliases)(
            *operands, **encoded
        )[:-1]
    )
