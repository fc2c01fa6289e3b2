"""The ways to spell padding, and those that pad with the input's own values."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .arguments import LARGEST_INT, as_int, as_list

PaddingLike = str | int | Sequence[int | Sequence[int]]
Pairs = tuple[tuple[int, int], ...]

LAX_NAMES = ("SAME", "SAME_LOWER", "VALID")
_NAMES = (*LAX_NAMES, "CAUSAL", "CIRCULAR", "REFLECT", "EDGE")
_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect", "EDGE": "edge"}
_ALIASES = {"REPLICATE": "EDGE"}  # As PyTorch calls it.


@dataclasses.dataclass(frozen=True)
class Padding:
    pairs: Pairs
    mode: str | None = None  # `jnp.pad`'s mode; None for zeros, which need no padded copy.

    def copy(self, x: jax.Array) -> jax.Array:
        """Pads channels-last x by `mode`."""
        return jnp.pad(x, ((0, 0), *self.pairs, (0, 0)), self.mode or "constant")

    def fold(self, padded: jax.Array) -> jax.Array:
        """The adjoint of `copy`: adds the borders back onto where they were copied from."""
        inner = [
            slice(lo, n - hi) for (lo, hi), n in zip(self.pairs, padded.shape[1:], strict=False)
        ]
        return jax.linear_transpose(self.copy, padded[:, *inner])(padded)[0]


def _pair(item: Any) -> tuple[int, int] | None:
    items = as_list(item)
    ends = [as_int(end) for end in ([item, item] if items is None else items)]
    match ends:
        case [int(low), int(high)] if max(abs(low), abs(high)) <= LARGEST_INT:
            return low, high
    return None


def parse_padding(caller: str, padding: PaddingLike, rank: int) -> str | Pairs:
    """An upper-case name, or a (low, high) pair for each axis."""
    if isinstance(padding, str):
        name = re.sub(r"[\s-]+", "_", padding.strip()).upper()
        if (name := _ALIASES.get(name, name)) in _NAMES:
            return name
    else:
        items = as_list(padding)
        if items is None or (rank == 1 and len(items) == 2):
            items = [padding] * rank
        pairs = tuple(pair for pair in map(_pair, items) if pair is not None)
        if len(pairs) == len(items) == rank:
            return pairs
    raise ValueError(
        f"{caller}: padding must be one of {', '.join(_NAMES)}, an int, or an int or a (low, high) "
        f"pair for each of the {rank} spatial axes. Got {padding!r}."
    )


def resolve_padding(
    padding: str | Pairs, sizes: Sequence[int], extents: Sequence[int], strides: Sequence[int]
) -> Padding:
    """The amounts for an input of `sizes` and a dilated window of `extents`."""
    if not isinstance(padding, str):
        return Padding(padding)
    if padding in LAX_NAMES:
        return Padding(tuple(lax.padtype_to_pads(sizes, extents, strides, padding)))
    if padding == "CAUSAL":
        others = lax.padtype_to_pads(sizes, extents, strides, "SAME")[1:]
        return Padding(((extents[0] - 1, 0), *others))
    return Padding(tuple(((extent - 1) // 2, extent // 2) for extent in extents), _MODES[padding])
