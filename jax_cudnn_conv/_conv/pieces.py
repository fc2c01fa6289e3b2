"""A call's tensors that are passed as their two pieces along the channels, to save a concatenation
or a split. ffi/runtime/pieces.h has the handler's side."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import lax

from .._runtime.custom_call import Attributes
from .problem import ROLES, Pass


class Pieces(NamedTuple):
    """A first piece stands in its tensor's place. Second ones follow all the other operands, in
    that order, or all the other results."""

    operands: tuple[tuple[int, int], ...] = ()  # The place of each, and its first piece's channels.
    result: int = 0  # The channels of the first result's first piece, if it has two.

    def __bool__(self) -> bool:
        return bool(self.operands or self.result)

    def attributes(self, pass_: Pass) -> Attributes:
        # The slots of a region's operands follow those of x, w and y.
        by_slot = {
            ROLES.index(pass_.operands[place]) if place < 2 else place + 1: channels
            for place, channels in self.operands
        }
        by_slot |= {ROLES.index(pass_.result): self.result} if self.result else {}
        return {"piece_slots": (*by_slot,), "first_channels": (*by_slot.values(),)} if self else {}

    def joined(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        whole = [*operands[: len(operands) - len(self.operands)]]
        for (place, _), second in zip(self.operands, operands[len(whole) :], strict=True):
            whole[place] = lax.concatenate([whole[place], second], second.ndim - 1)
        return whole

    def cut(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        whole, *others = results
        if not self.result:
            return [whole, *others]
        return [whole[..., : self.result], *others, whole[..., self.result :]]
