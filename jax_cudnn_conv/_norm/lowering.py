"""How the sums are lowered: to our kernel on CUDA where that gains, and else to plain JAX."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir

from .._runtime.jax_private import with_numbered_devices
from .._runtime.options import Options
from .._runtime.x64 import x64_for
from .._sharding import automatic, explicit
from .._sharding.mode import Mode, mode_of_lowering
from . import handler
from .reduction import Reduction
from .shard import ShardedReduction


def lower(function: Callable[..., Sequence[jax.Array]], ctx: Any, operands: Any) -> Any:
    with x64_for(*ctx.avals_in, *ctx.avals_out):
        return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)


def lower_plainly(meaning: Callable[..., Any], ctx: Any, *operands: Any, **params: Any) -> Any:
    def run(*arrays: jax.Array) -> list[jax.Array]:
        return [
            explicit.with_automatic_axes(lambda *a, i=i: meaning(*a, **params)[i], aval)(*arrays)
            for i, aval in enumerate(ctx.avals_out)
        ]

    return lower(run, ctx, operands)


def _local_sums(
    reduction: Reduction, options: Options, values: jax.Array, *known: jax.Array
) -> jax.Array:
    if handler.obstacle(reduction, values, (*known, values)[0], options, Mode.WHOLE):
        return reduction.sums(values, *known) if known else reduction.moments(values)
    return handler.call(reduction, options, [values], known)[-1]


def _as_stored(array: jax.Array) -> jax.Array:
    info = jnp.finfo(array.dtype)
    return lax.reduce_precision(array, info.nexp, info.nmant) if info.bits == 16 else array


def _times_derivative(reduction: Reduction, values: jax.Array, *known: jax.Array) -> jax.Array:
    """XLA may make an operand anew here and skip its rounding. The kernel has summed the rounded
    one, and the two parts of x's gradient cancel only if they are of the same numbers."""
    return reduction.times_derivative(*map(_as_stored, (values, *known))).astype(values.dtype)


def cotangent_and_sums(
    reduction: Reduction, options: Options, values: Sequence[jax.Array], known: Sequence[jax.Array]
) -> list[jax.Array]:
    """On one device, for the sum of the `values`."""
    # Cotangents that are read only once need no storing: XLA makes them where it reads them.
    stores = reduction.reads_output or len(values) > 1
    if stores and not handler.obstacle(reduction, values[0], known[0], options, Mode.WHOLE):
        return handler.call(reduction, options, values, known, stores=True)
    total = sum(values[1:], values[0])
    return [
        _times_derivative(reduction, total, *known),
        _local_sums(reduction, options, total, *known),
    ]


def lower_for_cuda(
    meaning: Callable[..., Any], ctx: Any, *operands: Any, reduction: Reduction, options: Options
) -> Any:
    """The operands are the values, and then those that the reduction knows."""
    mode, values, x = mode_of_lowering(ctx), ctx.avals_in[0], ctx.avals_in[bool(reduction.known)]
    if handler.obstacle(reduction, values, x, options, mode):
        return lower_plainly(meaning, ctx, *operands, reduction=reduction, options=options)

    def run(values: jax.Array, *known: jax.Array) -> list[jax.Array]:
        if mode is Mode.WHOLE:
            return (
                cotangent_and_sums(reduction, options, [values], known)
                if known
                else [_local_sums(reduction, options, values)]
            )
        on_shards = explicit.run_on_shards if mode is Mode.EXPLICIT else automatic.run_on_shards
        sums = on_shards(ShardedReduction(reduction, options, x.shape, _local_sums), values, *known)
        if not known:
            return [sums]
        times_derivative = explicit.with_automatic_axes(
            partial(_times_derivative, reduction), ctx.avals_out[0]
        )
        return [times_derivative(values, *known), sums]

    return lower(run, with_numbered_devices(ctx) if mode is Mode.AUTOMATIC else ctx, operands)
