"""A pass as a call of the native handler. ffi/attributes.h reads what this module writes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._library import TARGET, native
from ._options import Options
from ._problem import ROLES, Pass, Problem, Role, Shape

_VERSION = 1
_KIB, _MIB = 1 << 10, 1 << 20
_DEPTHWISE_BYTES_PER_WEIGHT = 64  # The least that our kernels need: 16 float32 partial sums.


def _outputs_first(problem: Problem, role: Role) -> Shape:
    shape = problem.shape(role)
    return (shape[-1], *shape[:-1]) if role == "w" else shape


def _is_depthwise(problem: Problem, dtype: np.dtype) -> bool:
    """Whether our own kernels can run it: each group has one channel on one side."""
    narrow = problem.in_channels == 1 or (problem.out_channels == 1 and problem.groups > 1)
    return narrow and dtype != np.float64


def _is_exact(problem: Problem, dtype: np.dtype) -> bool:
    return dtype == np.float32 and not problem.allows_tf32


def _workspace_bytes(pass_: Pass, problem: Problem, dtype: np.dtype) -> int:
    """Scratch memory for a pass, by a rule, so that the program does not depend on any GPU."""
    x, w, y = (math.prod(problem.shape(role)) for role in ROLES)
    # Engines that split their sums keep partial results, which weight gradients depend on most.
    ceiling = (32 if pass_ is Pass.WGRAD else 16) * _MIB
    size = min(4 * (x + y) + 64 * w + 256 * _KIB, max(ceiling, 8 * w))
    if _is_depthwise(problem, dtype):
        size = max(size, _DEPTHWISE_BYTES_PER_WEIGHT * w)
        if problem.groups > 1 or problem.out_channels == 1:
            return size
    # cuDNN copies the activations to pad their channels to whole vectors, and to make them
    # channels-first for its engines without tensor cores.
    channels = (problem.in_channels, problem.out_channels)
    ragged = any(count * dtype.itemsize % 16 for count in channels)
    if ragged or _is_exact(problem, dtype) or dtype == np.float64:
        copies = sum(n // c * (c + -c % 8) for n, c in zip((x, y), channels, strict=True))
        size += min(copies * dtype.itemsize, 256 * _MIB)
    return size


def attributes(pass_: Pass, problem: Problem, dtype: np.dtype, options: Options) -> dict[str, Any]:
    named_pass, slash, _ = options.engine.partition("/")
    binds = not slash or named_pass == str(pass_)
    workspace = _workspace_bytes(pass_, problem, dtype)
    if options.workspace_limit is not None:
        workspace = min(workspace, int(options.workspace_limit))
    # cuDNN's fast engines want the kernel's output channels first, and our own kernels last.
    needed = max(_DEPTHWISE_BYTES_PER_WEIGHT * math.prod(problem.shape("w")), _KIB)
    outputs_last = (
        _is_depthwise(problem, dtype) and options.engine != "cudnn" and workspace >= needed
    )
    return {
        "version": _VERSION,
        "pass": str(pass_),
        "dtype": dtype.name,
        **{role: _outputs_first(problem, role) for role in ROLES},
        "strides": problem.along("stride"),
        "dilation": problem.along("dilation"),
        "pad_low": problem.along("low"),
        "pad_high": problem.along("high"),
        "exact": int(_is_exact(problem, dtype)),
        "outputs_last": int(outputs_last),
        "autotune": int(options.autotune),
        "engine": options.engine if binds else "auto",
        "workspace_bytes": workspace,
    }


def run(pass_: Pass, problem: Problem, a: jax.Array, b: jax.Array, options: Options) -> jax.Array:
    """Runs a problem that is not empty and has no negative padding."""
    native()
    values = attributes(pass_, problem, a.dtype, options)
    # Plain transposes, which XLA can fuse with a cast of the kernel or cancel against others.
    transposed = None if values["outputs_last"] else "w"
    operands = [
        jnp.moveaxis(array, -1, 0) if role == transposed else array
        for role, array in zip(pass_.operands, (a, b), strict=True)
    ]
    role = pass_.result
    results = (
        jax.ShapeDtypeStruct(values[role] if role == transposed else problem.shape(role), a.dtype),
        jax.ShapeDtypeStruct((values["workspace_bytes"],), np.uint8),
    )
    encoded = {
        k: v if isinstance(v, str) else np.asarray(v, np.int64)[()] for k, v in values.items()
    }
    result, _ = jax.ffi.ffi_call(TARGET, results)(*operands, **encoded)
    return jnp.moveaxis(result, 0, -1) if role == transposed else result
