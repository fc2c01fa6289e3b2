"""Runs windows that do not overlap as a GEMM, whose K is a window's taps and channels."""

import dataclasses

import jax
from jax import lax

from ..problem import Axis, Problem, Role, extent
from .rewrite import Rewrite, resize


def _pitch(axis: Axis) -> int:
    return axis.stride if axis.out > 1 else extent(axis.window, axis.dilation)


def has_patches(problem: Problem) -> bool:
    """Whether the windows are apart, and the layer is not a plain GEMM already."""
    are_apart = all(extent(a.window, a.dilation) <= _pitch(a) for a in problem.axes)
    return are_apart and (problem.taps > 1 or max(problem.along("stride")) > 1)


class Patches(Rewrite):
    def __init__(self, outer: Problem) -> None:
        axes = tuple(Axis(axis.out, 1, axis.out, 1, 1, 0) for axis in outer.axes)
        self.outer = outer
        self.inner = dataclasses.replace(
            outer, in_channels=outer.taps * outer.in_channels, axes=axes
        )

    def __str__(self) -> str:
        return "matrix product of patches" if self.outer.taps > 1 else "subsample"

    def copied(self, role: Role) -> int:
        outer = self.outer
        is_whole = all(
            a.low == 0 and a.size == a.window * a.out and _pitch(a) == a.window for a in outer.axes
        )
        # Only along the last axis do a window's pixels lie side by side.
        is_reshape = is_whole and outer.groups == 1 and outer.taps == outer.axes[-1].window
        return (
            0 if role != "x" or is_reshape else max(outer.elements("x"), self.inner.elements("x"))
        )

    def enter(self, role: Role, array: jax.Array) -> jax.Array:
        if role != "x":
            return array.reshape(self.inner.shape(role))
        rank = self.outer.rank
        array = array.reshape(*array.shape[:-1], self.outer.groups, -1)
        for i, axis in enumerate(self.outer.axes):
            at, pitch = 2 * i + 1, _pitch(axis)
            array = resize(array, at, -axis.low, axis.out * pitch)
            array = array.reshape(*array.shape[:at], axis.out, pitch, *array.shape[at + 1 :])
            array = lax.slice_in_dim(
                array, 0, extent(axis.window, axis.dilation), axis.dilation, at + 1
            )
        # Batch, windows, groups, taps, channels.
        order = (0, *range(1, 2 * rank + 2, 2), *range(2, 2 * rank + 3, 2))
        return array.transpose(order).reshape(self.inner.shape("x"))
