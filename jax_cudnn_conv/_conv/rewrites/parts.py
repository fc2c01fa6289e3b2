"""Cuts a very long weight gradient into a stack of shorter ones, and adds them up.

A float32 sum stops growing after about 2^24 terms of one sign. Tensor cores drop low bits instead
of rounding, and so lose 3e-3 of a sum of 2^19 terms, in any dtype. Engines split their sums to keep
the GPU busy, finely on a narrow layer but hardly at all on a wide one. The tuner drops those that
do not split enough, and this sees to it that some are left.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from ..._runtime.custom_call import VECTOR_BYTES
from ..problem import Problem, Role, round_up
from .rewrite import Rewrite, resize, with_channels_of
from .stack import can_stack

MAX_TERMS, TENSOR_CORE_TERMS = 1 << 24, 1 << 19
# About how many weights it takes to keep a GPU busy, and how many splits can be counted on.
_BUSY_WEIGHTS, _MOST_SPLITS = 1 << 20, 8


class Parts(Rewrite):
    """Cuts the inner problem of `whole` into `count` parts, along one of y's axes. Each group's
    channels are padded with zeros to a multiple of `vector`."""

    def __init__(self, whole: Rewrite, axis: int, count: int, length: int, vector: int) -> None:
        self.outer, self.stack = whole.outer, whole.stack * count
        self._whole, self._axis, self._count, self._length = whole, axis, count, length
        if axis == 0:
            self.inner = dataclasses.replace(whole.inner, batch=length)
        else:
            axes = list(whole.inner.axes)
            empty = dataclasses.replace(axes[axis - 1], size=0, out=length, low=0)
            axes[axis - 1] = dataclasses.replace(empty, size=empty.least_high)
            self.inner = dataclasses.replace(whole.inner, axes=tuple(axes))
        self.inner = dataclasses.replace(
            self.inner,
            in_channels=round_up(whole.inner.in_channels, vector),
            out_channels=round_up(whole.inner.out_channels, vector),
        )

    def __str__(self) -> str:
        return ", ".join(filter(None, (str(self._whole), f"sum of {self._count} parts")))

    def dtype(self, dtype: np.dtype) -> np.dtype:
        """cuDNN has no fast engine from 16 bits to 32, but TF32 holds either kind exactly."""
        return np.dtype(np.float32) if dtype.itemsize == 2 else dtype

    def copied(self, role: Role) -> int:
        whole = self._whole.inner
        is_even = self._axis == 0 and self._count * self._length == whole.batch
        is_padded = self.inner.shape(role)[-1] != whole.shape(role)[-1]
        is_moved = role == "w" or not is_even or is_padded
        return max(
            self._whole.copied(role), self.stack * self.inner.elements(role) if is_moved else 0
        )

    def enter(self, role: Role, array: jax.Array) -> jax.Array:
        """Only x and y enter."""
        array = self._whole.enter(role, array)
        array = array.reshape(self._whole.stack, *self._whole.inner.shape(role))
        array = with_channels_of(self.inner, role, array)
        axis, shape = self._axis + 1, self.inner.shape(role)
        if self._axis == 0:
            array = resize(array, axis, 0, self._count * self._length)
            return array.reshape(self.stack, *shape)
        cut, size = self._whole.inner.axes[self._axis - 1], shape[self._axis]
        step, low = (self._length * cut.stride, cut.low) if role == "x" else (self._length, 0)
        parts = [resize(array, axis, i * step - low, size) for i in range(self._count)]
        return jnp.stack(parts, 1).reshape(self.stack, *shape)

    def leave(self, role: Role, array: jax.Array) -> jax.Array:
        """Only w leaves."""
        parts = array.reshape(self._whole.stack, self._count, *array.shape[1:])
        total = with_channels_of(self._whole.inner, "w", parts.sum(1))
        return self._whole.leave(role, total if self._whole.stack > 1 else total[0])


def longest_sum(problem: Problem, dtype: np.dtype) -> int:
    if not problem.uses_tensor_cores(dtype):
        return MAX_TERMS
    return TENSOR_CORE_TERMS * min(max(_BUSY_WEIGHTS // problem.elements("w"), 1), _MOST_SPLITS)


def in_parts(whole: Rewrite, dtype: np.dtype) -> Rewrite:
    """Cuts a weight gradient's sum into parts. Returns `whole` if that is short enough."""
    sizes = whole.inner.shape("y")[:-1]
    enough = math.ceil(math.prod(sizes) / longest_sum(whole.inner, dtype))
    if enough == 1:
        return whole
    # Equal parts of the batch need no copy. Failing that, the longest axis is cut.
    cuts = [(0, sizes[0] // n) for n in range(enough, 4 * enough) if sizes[0] % n == 0]
    for axis in sorted(range(len(sizes)), key=lambda axis: -sizes[axis]):
        if sizes[axis] < min(enough, max(sizes)):
            break
        longest = max(sizes[axis] // enough, 1)
        cuts += [(axis, length) for length in range(longest, max(longest - 4, 0), -1)]
    # With channels in whole vectors, the parts of any cut can stack.
    every = (
        Parts(whole, axis, math.ceil(sizes[axis] / n), n, vector)
        for vector in (1, VECTOR_BYTES // 4)
        for axis, n in cuts
        if n < sizes[axis]
    )
    return next(p for p in every if can_stack(p.inner, p.dtype(dtype)))
