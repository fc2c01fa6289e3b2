"""Small arrays that are broadcast to a large one, and a run of shifts as one bias."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._conv.problem import Shape
from .._fusion.epilogue import cast


class Thin(NamedTuple):
    """An array that is broadcast to a larger one."""

    atom: Any
    axes: tuple[int, ...]  # The larger one's, for each of its own that is longer than 1.

    def ordered(self, array: jax.Array, axes: Sequence[int]) -> jax.Array:
        """The atom's value with those axes alone, in the order that they have among the `axes`."""
        units = [axis for axis, size in enumerate(array.shape) if size == 1]
        order = np.argsort([axes.index(axis) for axis in self.axes]).tolist()
        return jnp.squeeze(array, units).transpose(order)


class Shift(NamedTuple):
    operation: str  # "add" or "sub"
    term: Thin
    # The larger array's shape; its axes that make up the examples, if the term differs between
    # those; and then its channels'.
    shape: Shape
    axes: tuple[int, ...]

    def value(self, array: jax.Array) -> jax.Array:
        """A vector, or one for each example."""
        own, array = self.term.axes, self.term.ordered(array, self.axes)
        array = jnp.expand_dims(array, [i for i, axis in enumerate(self.axes) if axis not in own])
        *examples, channels = sizes = [self.shape[axis] for axis in self.axes]
        array = jnp.broadcast_to(array, sizes)
        return array.reshape(math.prod(examples), channels) if examples else array


def bias_of(
    shifts: Sequence[Shift], read: Callable[[Any], Any], dtype: np.dtype
) -> jax.Array | None:
    bias = None
    for shift in shifts:
        value = cast(shift.value(jnp.asarray(read(shift.term.atom))), dtype)
        value = -value if shift.operation == "sub" else value
        with jax.numpy_rank_promotion("allow"):
            bias = value if bias is None else bias + value
    return bias
