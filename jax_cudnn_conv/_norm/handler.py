"""A reduction as a call of its own on CUDA. ffi/norm/operation.cc reads it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._conv.problem import Shape
from .._runtime import custom_call
from .._runtime.library import native
from .._runtime.options import Options
from .._runtime.target import local_target
from .._sharding.mode import Mode
from .reduction import Reduction

TARGET = "jax_cudnn_conv_norm_sums"
_VERSION = 2
_DTYPES = ("float16", "bfloat16", "float32")
_LEAST_ELEMENTS, _LEAST_POSITIONS, _LEAST_VECTOR_BYTES = 1 << 16, 16, 8


def _describe(
    reduction: Reduction, values: Any, x: Any, adds: bool, stores: bool
) -> custom_call.Attributes:
    own = {"version": _VERSION, "shape": reduction.flat(x.shape), "dtype": values.dtype.name}
    return own | reduction.attributes(x) | {"other": int(adds), "stores": int(stores)}


def obstacle(reduction: Reduction, values: Any, x: Any, options: Options, mode: Mode) -> str:
    """Why XLA takes the sums, if it does. For moments, the values are x."""
    if other := {values.dtype.name, x.dtype.name}.difference(_DTYPES):
        return f"our kernels take no {other.pop()}"
    if any(map(jax.export.is_symbolic_dim, x.shape)) or not x.size:
        return "a size is symbolic or zero"
    if mode.obstacle or options.engine == "cudnn":
        return mode.obstacle or 'the option engine is "cudnn"'
    if missing := local_target().obstacle:
        return missing
    limit = options.workspace_limit
    if limit is not None and limit < native().norm_sums_workspace(
        _describe(reduction, values, x, False, False)
    ):
        return "workspace_limit leaves no room for partial sums"
    if options.engine == "kernel":
        return ""
    if x.size < _LEAST_ELEMENTS or reduction.count(x) < _LEAST_POSITIONS:
        return "they are too short to gain from a kernel"
    if x.shape[-1] * x.dtype.itemsize % _LEAST_VECTOR_BYTES:
        return f"the channels are no multiple of {_LEAST_VECTOR_BYTES} bytes"
    return ""


def known_operands(known: Sequence[jax.Array], shape: Shape, rows: int) -> list[jax.Array]:
    """As a call takes them beside values of that shape."""
    if not known:
        return []
    x, coefficients, *y = known
    small = (part.reshape(rows, -1) for part in jnp.unstack(coefficients, axis=-2))
    return [x.reshape(shape), *small, *(array.reshape(shape) for array in y)]


def call(
    reduction: Reduction,
    options: Options,
    values: Sequence[jax.Array],
    known: Sequence[jax.Array],
    stores: bool = False,
) -> list[jax.Array]:
    """Adds up the one or two `values`. Returns the sums, and before them, if it `stores`, the
    activation's cotangents."""
    like, x = values[0], (*known, values[0])[0]
    rows, _, channels = shape = reduction.flat(x.shape)
    attributes = _describe(reduction, like, x, len(values) > 1, stores)
    workspace = native().norm_sums_workspace(attributes)
    results = custom_call.call(
        TARGET,
        attributes | custom_call.policy(options, "auto", workspace) | {"autotune": 0},
        [*(array.reshape(shape) for array in values), *known_operands(known, shape, rows)],
        [jax.ShapeDtypeStruct(shape, like.dtype)] * stores
        + [jax.ShapeDtypeStruct((rows, channels), np.float32)] * reduction.results(x),
        workspace,
    )
    cotangent, sums = results[:stores], results[stores:]
    return [*(array.reshape(x.shape) for array in cotangent), reduction.stack(x.shape, *sums)]
