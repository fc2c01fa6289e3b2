"""What every rewrite is: another problem with the same trilinear form.

A rewrite maps each of x, w and y linearly to a tensor of the inner problem, so that the two forms
are equal. A pass then maps its operands, runs the inner pass, and takes the result back through the
transpose of its map. So one definition serves all three passes.
"""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax import lax

from ..problem import Pass, Problem, Role


def resize(array: jax.Array, axis: int, start: int, length: int) -> jax.Array:
    """`length` elements from `start` on, with zeros beyond either end."""
    edges = [(0, 0, 0)] * array.ndim
    edges[axis] = (-start, start + length - array.shape[axis], 0)
    return lax.pad(array, np.zeros((), array.dtype), edges) if any(edges[axis]) else array


def move_axis(array: jax.Array, source: int, destination: int) -> jax.Array:
    """`jnp.moveaxis` is jitted, which would add a millisecond to each lowering."""
    order = list(range(array.ndim))
    order.insert(destination % array.ndim, order.pop(source))
    return lax.transpose(array, order)


def _resize_groups(array: jax.Array, axis: int, groups: int, channels: int) -> jax.Array:
    """Pads or crops each group along that axis to so many channels."""
    before, after = array.shape[: axis % array.ndim], array.shape[axis % array.ndim + 1 :]
    if groups == 1 or array.shape[axis] == groups * channels:
        return resize(array, len(before), 0, groups * channels)
    grouped = resize(array.reshape(*before, groups, -1, *after), len(before) + 1, 0, channels)
    return grouped.reshape(*before, groups * channels, *after)


def with_channels_of(problem: Problem, role: Role, array: jax.Array) -> jax.Array:
    """Pads or crops the channels of the tensor `role`, or of a stack of them, to the problem's."""
    if role == "x":
        return _resize_groups(array, -1, problem.groups, problem.in_channels)
    array = _resize_groups(array, -1, problem.groups, problem.out_channels)
    return _resize_groups(array, -2, 1, problem.in_channels) if role == "w" else array


class Rewrite:
    """This base class leaves the problem as it is."""

    stack = 1  # If more, there are so many inner problems, along a new first axis of each tensor.

    def __init__(self, outer: Problem) -> None:
        self.outer = self.inner = outer

    def __str__(self) -> str:
        return ""

    def enter(self, role: Role, array: jax.Array) -> jax.Array:
        """Maps the outer problem's tensor `role` to the inner one's."""
        return array

    def leave(self, role: Role, array: jax.Array) -> jax.Array:
        """The transpose of `enter`."""
        if self.keeps(role):
            return array
        # Under shard_map the primal must vary as `array` does, or JAX would add a psum.
        primal = jax.typeof(array).update(shape=self.outer.shape(role), sharding=_unsplit(array))
        return jax.linear_transpose(partial(self.enter, role), primal)(array)[0]

    def keeps(self, role: Role) -> bool:
        """Whether that tensor enters as it is."""
        return (
            self.stack == 1
            and self.inner.shape(role) == self.outer.shape(role)
            and not self.copied(role)
        )

    def copied(self, role: Role) -> int:
        """About how many elements `enter` moves. A mere reshape moves none."""
        return 0

    def dtype(self, dtype: np.dtype) -> np.dtype:
        """The dtype of the inner operands and result."""
        return dtype

    def run(
        self, pass_: Pass, a: jax.Array, b: jax.Array, run_inner: Callable[..., jax.Array]
    ) -> jax.Array:
        """`run_inner` takes the inner pass's two operands."""
        result = run_inner(*map(self.enter, pass_.operands, (a, b)))
        return self.leave(pass_.result, result)


def _unsplit(array: jax.Array) -> jax.sharding.NamedSharding:
    return jax.typeof(array).sharding.update(spec=jax.sharding.PartitionSpec())
