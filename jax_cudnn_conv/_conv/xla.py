"""The three passes in terms of XLA's own convolution."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .problem import Pass, Problem, Shape, extent

_Padding = list[tuple[int, int]]


def channels_last(rank: int) -> lax.ConvDimensionNumbers:
    """The layout of a `Problem`, in lax's terms."""
    activations = (0, rank + 1, *range(1, rank + 1))
    return lax.ConvDimensionNumbers(activations, (rank + 1, rank, *range(rank)), activations)


def adjoint_kernel(w: jax.Array, groups: int) -> jax.Array:
    """Flips the window and swaps the input and output channels of each group. Undoes itself."""
    *window, inputs, outputs = w.shape
    w = lax.rev(w, range(len(window)))
    if groups == 1:
        return jnp.swapaxes(w, -1, -2)
    w = w.reshape(*window, inputs, groups, outputs // groups)
    return jnp.swapaxes(w, -1, -3).reshape(*window, outputs // groups, groups * inputs)


def is_lopsided(low: Any, high: Any) -> bool:
    """On an axis that is cropped at one end and padded at the other, XLA's CPU convolution reads
    out of bounds."""
    return not jax.export.is_symbolic_dim(low * high) and low * high < 0


def _resize_first(
    lhs: jax.Array, padding: _Padding, spread: Shape, axes: Sequence[int]
) -> tuple[jax.Array, _Padding, Shape]:
    """Applies the padding of those spatial axes that are lopsided. Returns what is left to do."""
    edges, padding, steps = [(0, 0, 0)] * lhs.ndim, list(padding), list(spread)
    for i, (low, high) in enumerate(padding):
        if is_lopsided(low, high):
            edges[axes[i]], padding[i], steps[i] = (low, high, spread[i] - 1), (0, 0), 1
    if any(map(any, edges)):
        lhs = lax.pad(lhs, np.zeros((), lhs.dtype), edges)
    return lhs, padding, tuple(steps)


def within_bounds(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    """lax's primitive, with its parameters, and safe from that fault."""
    axes = params["dimension_numbers"].lhs_spec[2:]
    lhs, padding, spread = _resize_first(lhs, params["padding"], params["lhs_dilation"], axes)
    params |= {"padding": tuple(padding), "lhs_dilation": spread}
    return lax.conv_general_dilated_p.bind(lhs, rhs, **params)


def run(pass_: Pass, problem: Problem, a: jax.Array, b: jax.Array, dtype: np.dtype) -> jax.Array:
    strides, dilation = problem.along("stride"), problem.along("dilation")
    layout, ones = channels_last(problem.rank), (1,) * problem.rank
    common: dict[str, Any] = {"precision": problem.precision, "preferred_element_type": dtype}

    def conv(
        lhs: jax.Array, rhs: jax.Array, steps: Shape, padding: _Padding, spread: Shape, *rest: Any
    ) -> jax.Array:
        lhs, padding, spread = _resize_first(lhs, padding, spread, layout.lhs_spec[2:])
        return lax.conv_general_dilated(lhs, rhs, steps, padding, spread, *rest, **common)

    if pass_ is Pass.FPROP:
        padding = [(axis.low, axis.high) for axis in problem.axes]
        return conv(a, b, strides, padding, ones, dilation, layout, problem.groups)
    if pass_ is Pass.DGRAD:
        # The adjoint kernel slides over y, spread out by the stride.
        reach = [extent(axis.window, axis.dilation) - 1 for axis in problem.axes]
        padding = [(r - x.low, r - x.least_high) for r, x in zip(reach, problem.axes, strict=True)]
        if problem.groups == 1:  # XLA knows an input gradient by the reversal just before it.
            outputs, inputs, *window = layout.rhs_spec
            kernel = lax.rev(a, window)
            layout = layout._replace(rhs_spec=(inputs, outputs, *window))
        else:
            kernel = adjoint_kernel(a, problem.groups)
        return conv(b, kernel, ones, padding, strides, dilation, layout, problem.groups)
    # y slides over x as the kernel, summing over the batch, so stride and dilation trade places.
    x, w, y = ((second, first, *spatial) for first, second, *spatial in layout)
    padding = [(axis.low, axis.least_high) for axis in problem.axes]
    swapped = lax.ConvDimensionNumbers(x, y, w)
    return conv(a, b, dilation, padding, ones, strides, swapped, 1, problem.groups)
