"""Circular, reflect, symmetric and edge padding, and its transpose, in plain JAX."""

from typing import NamedTuple

import jax
import numpy as np
from jax import lax


class Halo(NamedTuple):
    """The padding at one end of an axis. Its position j is a copy of position start + j * step.
    Without a start it is blank, and must be overwritten before it is read."""

    length: int = 0
    start: int = -1
    step: int = 0

    def of(self, x: jax.Array, axis: int) -> jax.Array:
        if self.start < 0:
            return lax.full((*x.shape[:axis], self.length, *x.shape[axis + 1 :]), 0, x.dtype)
        first, last = sorted((self.start, self.start + (self.length - 1) * self.step))
        piece = lax.slice_in_dim(x, first, last + 1, axis=axis)
        if self.step == 0:
            return piece.repeat(self.length, axis)
        return piece if self.step > 0 else lax.rev(piece, [axis])


class PaddedAxis(NamedTuple):
    size: int  # Without its halos.
    before: Halo = Halo()
    after: Halo = Halo()

    @property
    def padded(self) -> int:
        return self.before.length + self.size + self.after.length


Halos = tuple[PaddedAxis, ...]  # One for every axis of the array, padded or not.


def add_halos(x: jax.Array, halos: Halos) -> jax.Array:
    for axis, (_, *ends) in enumerate(halos):
        before, after = ([halo.of(x, axis)] if halo.length else [] for halo in ends)
        x = lax.concatenate([*before, x, *after], axis)
    return x


def fold_halos(padded: jax.Array, halos: Halos) -> jax.Array:
    """Adds each element of a halo to the one that `add_halos` copies there."""
    shape = [n - a.padded + a.size for n, a in zip(padded.shape, halos, strict=True)]
    wide = np.promote_types(padded.dtype, np.float32)
    transposed = jax.linear_transpose(
        lambda x: add_halos(x, halos), jax.ShapeDtypeStruct(shape, wide)
    )
    total: jax.Array = transposed(padded.astype(wide))[0]
    return total.astype(padded.dtype)
