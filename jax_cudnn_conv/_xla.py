"""The three passes in terms of XLA's own convolution."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ._problem import Pass, Problem, extent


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


def run(pass_: Pass, problem: Problem, a: jax.Array, b: jax.Array, dtype: np.dtype) -> jax.Array:
    strides, dilation = problem.along("stride"), problem.along("dilation")
    layout = channels_last(problem.rank)
    common = {"precision": problem.precision, "preferred_element_type": dtype}
    if pass_ is Pass.FPROP:
        padding = [(axis.low, axis.high) for axis in problem.axes]
        return lax.conv_general_dilated(
            a, b, strides, padding, None, dilation, layout, problem.groups, **common
        )
    if pass_ is Pass.DGRAD:
        # The adjoint kernel slides over y, spread out by the stride.
        reach = [extent(axis.window, axis.dilation) - 1 for axis in problem.axes]
        padding = [(r - x.low, r - x.least_high) for r, x in zip(reach, problem.axes, strict=True)]
        kernel, ones = adjoint_kernel(a, problem.groups), (1,) * problem.rank
        return lax.conv_general_dilated(
            b, kernel, ones, padding, strides, dilation, layout, problem.groups, **common
        )
    # y slides over x as the kernel, summing over the batch, so stride and dilation trade places.
    x, w, y = ((second, first, *spatial) for first, second, *spatial in layout)
    padding = [(axis.low, axis.least_high) for axis in problem.axes]
    swapped = lax.ConvDimensionNumbers(x, y, w)
    return lax.conv_general_dilated(
        a, b, dilation, padding, None, strides, swapped, 1, problem.groups, **common
    )
