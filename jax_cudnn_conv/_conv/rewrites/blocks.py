"""Turns blocks of neighbouring positions into channels.

That one idea folds the pixels of a thin layer, unfolds a thin side's windows, makes a matrix
product of windows that do not overlap, and pads channels to whole vectors.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from ..problem import Problem, Role, round_up
from .blocking import Blocking, Cut
from .rewrite import Rewrite, resize


def _pick(array: jax.Array, axis: int, places: jax.Array | np.ndarray) -> jax.Array:
    """`jnp.take` takes several times as long to lower. `places` ends in an axis of length one."""
    rank = array.ndim + places.ndim - 2
    kept = (*range(axis), *range(axis + places.ndim - 1, rank))
    sizes = [1 if i == axis else size for i, size in enumerate(array.shape)]
    axes = lax.GatherDimensionNumbers(kept, (axis,), (axis,))
    return lax.gather(array, places, axes, sizes, mode="promise_in_bounds")


def _cut(array: jax.Array, axis: int, cut: Cut) -> jax.Array:
    """Replaces an axis by two: the blocks, and their elements."""
    start = cut.picks[0]
    if not isinstance(cut.picks, range):
        array = resize(array, axis, start, (cut.count - 1) * cut.pitch + cut.picks[-1] - start + 1)
        blocks = lax.broadcasted_iota(np.int32, (cut.count, 1, 1), 0)
        picks = np.array(cut.picks, np.int32).reshape(1, -1, 1) - np.int32(start)
        return _pick(array, axis, lax.add(lax.mul(blocks, np.int32(cut.pitch)), picks))
    array = resize(array, axis, start, cut.count * cut.pitch)
    array = array.reshape(*array.shape[:axis], cut.count, cut.pitch, *array.shape[axis + 1 :])
    if len(cut.picks) == cut.pitch:
        return array
    return lax.slice_in_dim(array, 0, cut.picks[-1] - start + 1, cut.picks.step, axis + 1)


def _take(array: jax.Array, rows: np.ndarray) -> jax.Array:
    """Row -1 is zeros. They are selected, not multiplied in, so no NaN comes of them."""
    if np.array_equal(rows.ravel(), np.arange(len(array))):
        return array.reshape(*rows.shape, *array.shape[1:])
    padded = resize(array, 0, 0, len(array) + bool(rows.min() < 0))
    return _pick(padded, 0, np.where(rows < 0, len(array), rows).astype(np.int32)[..., None])


def lies_in_place(problem: Problem, axis: int, cut: Cut) -> bool:
    """Whether a block's elements are adjacent in memory already."""
    return cut.is_reshape and (cut.pitch == 1 or (axis == problem.rank - 1 and problem.groups == 1))


class Blocks(Rewrite):
    """A new channel is an element of a block, then an old channel. Each group's channels are padded
    to a `multiple`."""

    def __init__(self, outer: Problem, axes: Sequence[Blocking], multiple: int) -> None:
        self.outer, self.axes, self.swaps = outer, axes, axes[0].swaps
        self.adds_up = any(axis.repeats_taps for axis in axes)
        # These three go by the inner problem's roles.
        self._cuts = {"x": [axis.source for axis in axes], "y": [axis.target for axis in axes]}
        self._channels = {self.inner_role("x"): outer.in_channels}
        self._channels[self.inner_role("y")] = outer.out_channels
        self._filled = {
            side: math.prod(len(cut.picks) for cut in self._cuts[side]) * channels
            for side, channels in self._channels.items()
        }
        self.inner = dataclasses.replace(
            outer,
            in_channels=round_up(self._filled["x"], multiple),
            out_channels=round_up(self._filled["y"], multiple),
            axes=tuple(axis.inner for axis in axes),
        )

    def __str__(self) -> str:
        steps = [
            f"{'unfold' if self._unfolds(role) else 'fold'} {role} by {'x'.join(map(str, sizes))}"
            for role in ("x", "y")
            if max(sizes := [len(cut.picks) for cut in self._cuts[self.inner_role(role)]]) > 1
        ]
        if any(len(axis.source.picks) < axis.source.pitch for axis in self.axes):
            steps.append("subsample")
        if any(filled != self._padded(side) for side, filled in self._filled.items()):
            steps.append("pad channels")
        if self.inner.taps == 1:
            steps.append("matrix product")
        return ", ".join(steps) or ("adjoint" if self.swaps else "crop")

    def _unfolds(self, role: Role) -> bool:
        return any(cut.overlaps for cut in self._cuts[self.inner_role(role)])

    def copies(self, role: Role) -> bool:
        if role == "w":
            return True
        side = self.inner_role(role)
        in_place = all(lies_in_place(self.outer, *cut) for cut in enumerate(self._cuts[side]))
        return not in_place or self._filled[side] != self._padded(side)

    def enter(self, role: Role, array: jax.Array) -> jax.Array:
        if role == "w":
            return self._spread_kernel(array)
        side, rank, groups = self.inner_role(role), self.outer.rank, self.outer.groups
        array = array.reshape(*array.shape[:-1], groups, -1)
        for i, cut in enumerate(self._cuts[side]):
            array = _cut(array, 2 * i + 1, cut)
        # Batch, blocks, groups, elements, channels.
        order = (0, *range(1, 2 * rank + 2, 2), *range(2, 2 * rank + 3, 2))
        array = array.transpose(order).reshape(*self.inner.shape(side)[:-1], groups, -1)
        return resize(array, -1, 0, self._padded(side)).reshape(self.inner.shape(side))

    def leave(self, role: Role, array: jax.Array) -> jax.Array:
        # JAX would transpose the kernel's gather into a scatter, which adds in no fixed order.
        return self._collect_kernel(array) if role == "w" else super().leave(role, array)

    def _padded(self, side: Role) -> int:
        return self.inner.in_channels if side == "x" else self.inner.out_channels

    def _taps(self) -> np.ndarray:
        """`Blocking.taps` for all axes together, with each of its three indices flattened."""
        taps: np.ndarray = np.zeros((1, 1, 1), int)
        for axis in self.axes:
            old, new = taps[:, None, :, None, :, None], axis.taps()[None, :, None, :, None, :]
            both = np.where((old < 0) | (new < 0), -1, old * axis.outer.window + new)
            taps = both.reshape(np.multiply(both.shape[::2], both.shape[1::2]))
        return taps

    def _spread_kernel(self, w: jax.Array) -> jax.Array:
        groups = self.outer.groups
        w = w.reshape(-1, self.outer.in_channels, groups, self.outer.out_channels)
        w = _take(w.swapaxes(1, 3) if self.swaps else w, self._taps())
        w = w.transpose(0, 1, 3, 4, 2, 5).reshape(-1, self._filled["x"], groups, self._filled["y"])
        w = resize(resize(w, 1, 0, self._padded("x")), 3, 0, self._padded("y"))
        return w.reshape(self.inner.shape("w"))

    def _collect_kernel(self, w: jax.Array) -> jax.Array:
        taps, groups = self._taps(), self.outer.groups
        inputs, outputs = self._channels["x"], self._channels["y"]
        w = w.reshape(-1, self._padded("x"), groups, self._padded("y"))
        w = resize(resize(w, 1, 0, self._filled["x"]), 3, 0, self._filled["y"])
        w = w.reshape(*taps.shape[:2], inputs, groups, -1, outputs).transpose(0, 1, 4, 2, 3, 5)
        # Every tap stands in the same number of places.
        by_tap = np.argsort(taps, None, stable=True)[np.count_nonzero(taps < 0) :]
        places = by_tap.reshape(self.outer.taps, -1)
        w = _take(w.reshape(-1, inputs, groups, outputs), places).sum(1)
        return (w.swapaxes(1, 3) if self.swaps else w).reshape(self.outer.shape("w"))
