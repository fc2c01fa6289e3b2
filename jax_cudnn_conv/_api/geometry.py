"""Builds the `Problem` of a convolution, or of its adjoint, from user-level arguments."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import core

from .._conv.primitives import bind
from .._conv.problem import Pass, Shape, extent, make_problem
from .._passes.views import repeat
from .padding import Padding, Pairs, resolve_padding


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer:
    """Its arguments, checked."""

    caller: str
    padding: str | Pairs
    strides: Shape
    dilation: Shape
    groups: int
    precision: Any
    dtype: np.dtype


def window_extents(w: jax.Array, dilation: Shape) -> list[int]:
    return [extent(window, d) for window, d in zip(w.shape[:-2], dilation, strict=True)]


def forward(layer: Layer, x: jax.Array, w: jax.Array, factors: Shape) -> jax.Array:
    """x is upsampled by the `factors` first."""
    caller, padding, strides, dilation = layer.caller, layer.padding, layer.strides, layer.dilation
    extents = window_extents(w, dilation)
    x = repeat(x, (1, *factors, 1))
    pads = resolve_padding(padding, x.shape[1:-1], extents, strides)
    if pads.mode:
        x, pads = pads.copy(x), Padding(((0, 0),) * len(strides))
    sizes = x.shape[1:-1]
    padded = [size + low + high for size, (low, high) in zip(sizes, pads.pairs, strict=True)]
    if any(isinstance(size, int) and size < 0 for size in padded):
        raise ValueError(f"{caller}: padding {pads.pairs} removes more than x's size, {sizes}.")
    out = [
        core.max_dim((size - span) // stride + 1, 0)
        for size, span, stride in zip(padded, extents, strides, strict=True)
    ]
    problem = make_problem(
        x.shape[0], w.shape, layer.groups, layer.precision,
        size=sizes, out=out, stride=strides, dilation=dilation, low=[low for low, _ in pads.pairs],
    )  # fmt: skip
    return bind(Pass.FPROP, problem, layer.dtype, x=x, w=w)


def adjoint(layer: Layer, y: jax.Array, w: jax.Array, output_padding: Shape | None) -> jax.Array:
    caller, padding, strides, dilation = layer.caller, layer.padding, layer.strides, layer.dilation
    extents, out = window_extents(w, dilation), y.shape[1:-1]
    # `stride` input sizes lead to each output size, and output_padding counts from the smallest.
    keeps_size = isinstance(padding, str) and padding != "VALID"
    if output_padding is None:
        output_padding = tuple(stride - 1 if keeps_size else 0 for stride in strides)
    limits = strides if keeps_size else tuple(map(max, strides, dilation))
    if any(extra >= limit for extra, limit in zip(output_padding, limits, strict=True)):
        raise ValueError(
            f"{caller}: output_padding {output_padding} must be smaller than "
            f"{'the strides' if keeps_size else 'the stride or the dilation'}, {limits}."
        )
    sizes = [
        (n - 1) * s + 1 + extra for n, s, extra in zip(out, strides, output_padding, strict=True)
    ]
    pads = resolve_padding(padding, sizes, extents, strides)
    if pads.mode or not keeps_size:
        removed = [0 if pads.mode else low + high for low, high in pads.pairs]
        sizes = [n + span - 1 - r for n, span, r in zip(sizes, extents, removed, strict=True)]
    sizes = [0 if n == 0 else size for n, size in zip(out, sizes, strict=True)]
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ValueError(f"{caller}: padding {pads.pairs} removes more than the whole result.")
    low = [0 if pads.mode else low for low, _ in pads.pairs]
    problem = make_problem(
        y.shape[0], w.shape, layer.groups, layer.precision,
        size=sizes, out=out, stride=strides, dilation=dilation, low=low,
    )  # fmt: skip
    x = bind(Pass.DGRAD, problem, layer.dtype, y=y, w=w)
    return pads.fold(x) if pads.mode and 0 not in out else x
