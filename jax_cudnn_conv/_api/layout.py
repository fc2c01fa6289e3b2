"""Moves the `cudnn_conv*` functions' arrays to and from the layout of a `Problem`."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from .._conv.problem import Shape
from .arguments import as_int

# By rank. "NHWC" and "NCHW" stand for their family at any rank.
_SPATIAL_NAMES = {1: ("W", "L", "H", "HW"), 2: ("HW",), 3: ("DHW", "HW")}


def one_batch_axis(x: jax.Array, rank: int) -> tuple[jax.Array, Shape]:
    """x with its batch axes, if any, merged into one, and the shape that they had."""
    batch_shape = x.shape[: -rank - 1]
    return x.reshape(math.prod(batch_shape), *x.shape[-rank - 1 :]), batch_shape


def is_channels_first(caller: str, name: str, ranks: Sequence[int]) -> bool:
    spatial = [axes for rank in ranks for axes in _SPATIAL_NAMES[rank]]
    names = {f"N{axes}C": False for axes in spatial} | {f"NC{axes}": True for axes in spatial}
    if not isinstance(name, str) or name.strip().upper() not in names:
        raise ValueError(
            f'{caller}: layout must be "NHWC" (channels last) or "NCHW" (channels first). '
            f"Got {name!r}."
        )
    return names[name.strip().upper()]


class Layout:
    """The layout of one call. Making it checks the ranks and channels of x and w."""

    def __init__(
        self,
        caller: str,
        rank: int,
        name: str,
        x: jax.Array,
        w: jax.Array,
        groups: int,
        transposed: bool,
    ) -> None:
        self._caller, self._rank = caller, rank
        self._channels_first = is_channels_first(caller, name, [rank])
        self.channel_axis = -rank - 1 if self._channels_first else -1
        self._check_ranks(x, w)
        self._check_channels(x, w, groups, transposed)
        self._batch_shape = x.shape[: -rank - 1]

    def activations_in(self, x: jax.Array) -> jax.Array:
        return one_batch_axis(jnp.moveaxis(x, self.channel_axis, -1), self._rank)[0]

    def activations_out(self, y: jax.Array) -> jax.Array:
        return jnp.moveaxis(y.reshape(*self._batch_shape, *y.shape[1:]), -1, self.channel_axis)

    def kernel_in(self, w: jax.Array) -> jax.Array:
        return w.transpose(self._to_hwio) if self._channels_first else w

    @property
    def _to_hwio(self) -> tuple[int, ...]:
        return (*range(2, self._rank + 2), 1, 0)

    def _kernel_name(self, channels_first: bool) -> str:
        spatial = _SPATIAL_NAMES[self._rank][0]
        return f"OI{spatial}" if channels_first else f"{spatial}IO"

    def _check_ranks(self, x: jax.Array, w: jax.Array) -> None:
        rank = self._rank
        if w.ndim != rank + 2:
            other = w.ndim - 2
            hint = f" For {other}-D, use {self._caller[:-2]}{other}d." if 1 <= other <= 3 else ""
            raise ValueError(
                f"{self._caller}: w must have {rank + 2} axes "
                f"({self._kernel_name(self._channels_first)}), but has shape {w.shape}.{hint}"
            )
        if x.ndim < rank + 1:
            raise ValueError(
                f"{self._caller}: x must have {rank} spatial axes and a channel axis, after any "
                f"batch axes, but has shape {x.shape}. Add a missing channel axis with "
                f"jnp.expand_dims(x, {self.channel_axis})."
            )

    def _check_channels(self, x: jax.Array, w: jax.Array, groups: int, transposed: bool) -> None:
        caller, first = self._caller, self._channels_first
        if (as_int(groups) or 0) < 1:
            raise ValueError(f"{caller}: groups must be an int of at least 1. Got {groups!r}.")

        def read(channels_first: bool) -> tuple[int, int]:
            """The channels that w takes from x, and its O axis."""
            inputs, outputs = w.shape[1::-1] if channels_first else w.shape[-2:]
            return outputs if transposed else inputs * groups, outputs

        channels, (takes, outputs) = x.shape[self.channel_axis], read(first)
        if channels % groups:
            raise ValueError(f"{caller}: groups={groups} must divide x's {channels} channels.")
        if takes != channels:
            other = '"NHWC" with channels-last' if first else '"NCHW" with channels-first'
            rank = self._rank
            if read(not first)[0] == channels:
                order = (rank + 1, rank, *range(rank)) if first else self._to_hwio
                hint = (
                    f"It looks like an {self._kernel_name(not first)} kernel: pass "
                    f"layout={other} x, or w.transpose{order}."
                )
            elif x.shape[-1 if first else -rank - 1] == takes:
                hint = f"x looks like it has the other layout: pass layout={other} x and w."
            elif transposed:
                hint = "w is the kernel of the forward convolution, so O must be x's channels."
            else:
                hint = f"I must be x's channels divided by groups, which is {channels // groups}."
            raise ValueError(
                f"{caller}: x has {channels} channels, but w of shape {w.shape} is read as "
                f"{self._kernel_name(first)} and takes {takes}"
                f"{f' with groups={groups}' if groups != 1 else ''}.\n{hint}"
            )
        if outputs % groups:
            raise ValueError(
                f"{caller}: groups={groups} must divide w's {outputs} output channels."
            )
