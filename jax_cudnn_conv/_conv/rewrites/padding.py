"""Pads channels to whole vectors, which the fastest kernels need.

Both operands are padded, so the zeros only meet each other, or fill results that are cut off.
"""

import dataclasses

import jax

from ..problem import Role, round_up
from .rewrite import Rewrite, with_channels_of


class PaddedChannels(Rewrite):
    """Pads each group of the inner problem of `first` to a `multiple` of channels."""

    def __init__(self, first: Rewrite, multiple: int) -> None:
        self.outer, self._first = first.outer, first
        self.inner = dataclasses.replace(
            first.inner,
            in_channels=round_up(first.inner.in_channels, multiple),
            out_channels=round_up(first.inner.out_channels, multiple),
        )

    def __str__(self) -> str:
        return ", ".join(filter(None, (str(self._first), "pad channels")))

    def copied(self, role: Role) -> int:
        # XLA joins the padding to the first rewrite's copy.
        is_padded = self.inner.shape(role) != self._first.inner.shape(role)
        return max(self._first.copied(role), self.inner.elements(role) if is_padded else 0)

    def enter(self, role: Role, array: jax.Array) -> jax.Array:
        return with_channels_of(self.inner, role, self._first.enter(role, array))

    def leave(self, role: Role, array: jax.Array) -> jax.Array:
        return self._first.leave(role, with_channels_of(self._first.inner, role, array))
