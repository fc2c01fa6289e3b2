"""What every rewrite is: another problem with the same trilinear form.

A rewrite maps each of x, w and y linearly to a tensor of the inner problem, so that the two forms
are equal. A pass then maps its operands, runs the inner pass, and takes the result back through the
transpose of its map. So one definition serves all three passes.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..call import Term
from ..problem import Pass, Problem, Role

_SWAPPED: dict[Role, Role] = {"x": "y", "w": "w", "y": "x"}


def swapped(role: Role, swaps: bool) -> Role:
    return _SWAPPED[role] if swaps else role


def resize(array: jax.Array, axis: int, start: int, length: int) -> jax.Array:
    """`length` elements from `start` on, with zeros beyond either end."""
    edges = [(0, 0, 0)] * array.ndim
    edges[axis] = (-start, start + length - array.shape[axis], 0)
    return lax.pad(array, np.zeros((), array.dtype), edges) if any(edges[axis]) else array


class Rewrite:
    """This base class leaves the problem as it is."""

    swaps = False  # Whether x becomes the inner problem's y, and y its x.
    stack = 1  # If more, there are so many inner problems, along a new first axis of each tensor.
    adds_up = False  # Whether a weight's gradient is the sum of several of the inner problem's.

    def __init__(self, outer: Problem) -> None:
        self.outer = self.inner = outer

    def __str__(self) -> str:
        return ""

    def enter(self, role: Role, array: jax.Array) -> jax.Array:
        """From the outer problem's tensor `role` to the inner one's."""
        return array

    def leave(self, role: Role, array: jax.Array) -> jax.Array:
        """The transpose of `enter`."""
        # Under shard_map the primal must vary as `array` does, or JAX would add a psum.
        primal = jax.typeof(array).update(shape=self.outer.shape(role), sharding=_unsplit(array))
        return jax.linear_transpose(partial(self.enter, role), primal)(array)[0]

    def enter_term(self, pass_: Pass, term: Term, array: jax.Array) -> jax.Array:
        """For a result that is only reshaped, so an inner position holds whole outer ones."""
        if term.is_whole:
            return self.enter(pass_.result, array)
        channels = self.inner.shape(self.inner_role(pass_.result))[-1]
        tiled = jnp.tile(array, channels // array.shape[-1])
        # The handler knows the bias of a single example as an ordinary one.
        return tiled[0] if term.by_example and len(tiled) == 1 else tiled

    def copies(self, role: Role) -> bool:
        """Whether `enter` moves data, rather than only reshaping it."""
        return False

    def dtypes(self, pass_: Pass, dtype: np.dtype) -> tuple[np.dtype, np.dtype]:
        """Of the inner operands and result. Terms that may yet cancel must not be rounded."""
        widens = pass_ is Pass.WGRAD and self.adds_up and dtype.itemsize == 2
        return dtype, np.dtype(np.float32) if widens else dtype

    def inner_role(self, role: Role) -> Role:
        return swapped(role, self.swaps)

    def inner_pass(self, pass_: Pass) -> Pass:
        return Pass(self.inner_role(pass_.result))

    def run(
        self, pass_: Pass, a: jax.Array, b: jax.Array, run_inner: Callable[..., jax.Array]
    ) -> jax.Array:
        """`run_inner` takes the inner pass's two operands."""
        tensors = {
            self.inner_role(role): self.enter(role, array)
            for role, array in zip(pass_.operands, (a, b), strict=True)
        }
        result = run_inner(*(tensors[role] for role in self.inner_pass(pass_).operands))
        return self.leave(pass_.result, result)


def _unsplit(array: jax.Array) -> jax.sharding.NamedSharding:
    return jax.typeof(array).sharding.update(spec=jax.sharding.PartitionSpec())
