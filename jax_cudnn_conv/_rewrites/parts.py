"""Cuts a very long weight gradient into a stack of shorter ones, and adds them up.

A float32 sum stops growing after about 2^24 terms of one sign, and cuDNN marks all of its fast
engines as imprecise on such lengths. Tensor cores lose precision sooner, in proportion to the
length, which matters for an engine that does not split its sum.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from .._problem import Role
from .rewrite import Rewrite, resize
from .stack import can_stack

MAX_TERMS = 1 << 24
TF32_TERMS = 1 << 20  # An engine that does not split this many is off by up to 3e-3.


class Parts(Rewrite):
    """Cuts the inner problem of `whole` into `count` parts, along one of y's axes."""

    def __init__(self, whole: Rewrite, axis: int, count: int, length: int) -> None:
        self.outer, self.swaps, self.stack = whole.outer, whole.swaps, whole.stack * count
        self._whole, self._axis, self._count, self._length = whole, axis, count, length
        if axis == 0:
            self.inner = dataclasses.replace(whole.inner, batch=length)
        else:
            axes = list(whole.inner.axes)
            empty = dataclasses.replace(axes[axis - 1], size=0, out=length, low=0)
            axes[axis - 1] = dataclasses.replace(empty, size=empty.least_high)
            self.inner = dataclasses.replace(whole.inner, axes=tuple(axes))

    def __str__(self) -> str:
        return ", ".join(filter(None, (str(self._whole), f"sum of {self._count} parts")))

    def copies(self, role: Role) -> bool:
        exact = self._axis == 0 and self._count * self._length == self._whole.inner.batch
        return role == "w" or not exact or self._whole.copies(role)

    def enter(self, role: Role, array: jax.Array) -> jax.Array:
        """For x and y."""
        array, role = self._whole.enter(role, array), self.inner_role(role)
        array = array.reshape(self._whole.stack, *self._whole.inner.shape(role))
        axis, shape = self._axis + 1, self.inner.shape(role)
        if self._axis == 0:
            array = resize(array, axis, 0, self._count * self._length)
            return array.reshape(self.stack, *shape)
        cut, size = self._whole.inner.axes[self._axis - 1], shape[self._axis]
        step, low = (self._length * cut.stride, cut.low) if role == "x" else (self._length, 0)
        parts = [resize(array, axis, i * step - low, size) for i in range(self._count)]
        return jnp.stack(parts, 1).reshape(self.stack, *shape)

    def leave(self, role: Role, array: jax.Array) -> jax.Array:
        """For w."""
        parts = array.reshape(self._whole.stack, self._count, *array.shape[1:])
        total = parts.sum(1, jnp.promote_types(array.dtype, "float32")).astype(array.dtype)
        return self._whole.leave(role, total if self._whole.stack > 1 else total[0])


def in_parts(whole: Rewrite, dtype: np.dtype) -> Rewrite:
    """For a weight gradient. Returns `whole` if that is short enough, or its parts cannot stack."""
    inner = whole.inner
    sizes = inner.shape("y")[:-1]
    terms = math.prod(sizes)
    limit = TF32_TERMS if dtype == np.float32 and inner.uses_tensor_cores(dtype) else MAX_TERMS
    if terms <= limit:
        return whole
    # Equal parts of the batch need no copy. The fewest that meet the limit come first, then those
    # that come closest to it.
    enough, least = math.ceil(terms / limit), math.ceil(terms / MAX_TERMS)
    counts = [*range(enough, 4 * enough), *range(enough - 1, max(least, 2) - 1, -1)]
    options = [Parts(whole, 0, n, inner.batch // n) for n in counts if inner.batch % n == 0]
    if least > 1:  # Only such a sum is worth a copy, since the usual engines split theirs.
        axis = max(range(len(sizes)), key=sizes.__getitem__)
        length = math.ceil(sizes[axis] / least)
        options.append(Parts(whole, axis, math.ceil(sizes[axis] / length), length))
    return next((o for o in options if can_stack(o.inner, dtype)), whole)
