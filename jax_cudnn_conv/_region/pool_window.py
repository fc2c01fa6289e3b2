"""The arithmetic of pooling, as element-wise JAX on shifted views, which XLA fuses well.

A window's winner is the number of the tap that gets its gradient, in row-major order.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._conv.problem import Shape

WINNER = np.dtype(np.int8)
# Of the windows that share a position. With more, a scatter does less work than a gather.
MOST_OVERLAP = 9


@dataclasses.dataclass(frozen=True)
class Axis:
    size: int
    window: int = 1
    stride: int = 1
    low: int = 0
    high: int = 0

    @property
    def out(self) -> int:
        return (self.low + self.size + self.high - self.window) // self.stride + 1

    @property
    def overlap(self) -> int:
        """The most windows that hold one position."""
        return -(-self.window // self.stride)


Axes = tuple[Axis, ...]  # One for every axis of the array, pooled or not.


def is_dilated(params: Mapping[str, Any]) -> bool:
    """Takes the parameters of one of lax's operations on windows."""
    return bool({*params.get("base_dilation", ()), *params.get("window_dilation", ())} - {1})


def _taps(axes: Axes, x: jax.Array, fill: float = -np.inf) -> Iterator[jax.Array]:
    padded = lax.pad(x, np.asarray(fill, x.dtype), [(a.low, a.high, 0) for a in axes])
    for tap in itertools.product(*(range(a.window) for a in axes)):
        ends = [start + (a.out - 1) * a.stride + 1 for start, a in zip(tap, axes, strict=True)]
        yield lax.slice(padded, tap, ends, [a.stride for a in axes])


def largest(x: jax.Array, axes: Axes) -> jax.Array:
    return functools.reduce(lax.max, _taps(axes, x))


def total(x: jax.Array, axes: Axes) -> jax.Array:
    return functools.reduce(lax.add, _taps(axes, x, 0))


def winner(x: jax.Array, axes: Axes) -> jax.Array:
    """As in XLA's select-and-scatter, the leader stays for as long as it is at least the next tap.
    So the first of a tie wins, a NaN takes the lead and loses it again, and padding can win."""
    leader, *others = _taps(axes, x)
    winners = jnp.zeros_like(leader, WINNER)
    for number, tap in enumerate(others, 1):
        stays = leader >= tap
        leader, winners = jnp.where(stays, leader, tap), jnp.where(stays, winners, np.int8(number))
    # Or XLA may keep x instead, and find the winners again wherever they are read.
    return lax.optimization_barrier(winners)


def repeat(x: jax.Array, factors: Shape) -> jax.Array:
    """Nearest upsampling, with a factor for each axis. Its gradient is a plain sum."""
    if math.prod(factors) == 1:
        return x
    pairs = [(size, f)[: 1 + (f > 1)] for size, f in zip(x.shape, factors, strict=True)]
    places = np.cumsum([0, *map(len, pairs)])[:-1].tolist()
    return lax.broadcast_in_dim(x, sum(pairs, ()), places).reshape(list(map(math.prod, pairs)))


def spread(winners: jax.Array, y: jax.Array, axes: Axes) -> jax.Array:
    """Gives y to the winners. A padded position is a block and a place in it, a stride long, and
    is asked for by the windows that start in that block and in the few before it."""
    if math.prod(a.overlap for a in axes) > 1:
        y = lax.optimization_barrier(y)  # Or XLA works it out again for each of them.
    blocks = [-(-(a.low + a.size) // a.stride) for a in axes]
    shape = [n for count, a in zip(blocks, axes, strict=True) for n in (count, a.stride)]
    wide = jnp.promote_types(y.dtype, np.float32) if y.dtype.itemsize > 2 else np.float32

    def moved(array: jax.Array, lags: tuple[int, ...]) -> jax.Array:
        edges = [(lag, n - lag - a.out, 0) for lag, n, a in zip(lags, blocks, axes, strict=True)]
        shifted = lax.pad(array, np.zeros((), array.dtype), edges)
        return lax.broadcast_in_dim(shifted, shape, range(0, len(shape), 2))

    def share(lags: tuple[int, ...]) -> jax.Array:
        number, is_tap = jnp.zeros(shape, np.int32), jnp.ones(shape, bool)
        for i, (lag, a) in enumerate(zip(lags, axes, strict=True)):
            tap = lax.broadcasted_iota(np.int32, shape, 2 * i + 1) + lag * a.stride
            number, is_tap = number * a.window + tap, is_tap & (tap < a.window)
        won = is_tap & (moved(winners, lags).astype(np.int32) == number)
        return jnp.where(won, moved(y, lags), 0).astype(wide)

    first, *others = map(share, itertools.product(*(range(a.overlap) for a in axes)))
    lengths = [count * a.stride for count, a in zip(blocks, axes, strict=True)]
    padded = sum(others, first).astype(y.dtype).reshape(lengths)
    return lax.slice(padded, [a.low for a in axes], [a.low + a.size for a in axes])
