"""Other spellings of nearest upsampling by a whole factor, and of its transpose. A gather and a
scatter come from `jax.image.resize`, and sums over windows from average pooling."""

import numpy as np
from jax import lax

from .._conv.problem import Shape
from .._region.pool_window import is_dilated
from .._region.region import DTYPES
from .constants import scalar_of, value_of
from .graph import Node
from .views import Digit, View


def _factor(small: Node, large: Node, indices: Node, axis: int) -> tuple[int, int] | None:
    old, new = small.shape, large.shape
    if len(old) != len(new) or old[:axis] + old[axis + 1 :] != new[:axis] + new[axis + 1 :]:
        return None
    if (picks := value_of(indices)) is None or picks.size <= old[axis]:
        return None
    factor = picks.size // old[axis]
    is_even = np.array_equal(picks.ravel(), np.arange(old[axis]).repeat(factor))
    return (axis, factor) if is_even else None


def _others(node: Node, axis: int) -> tuple[int, ...]:
    return tuple(i for i in range(len(node.shape)) if i != axis)


def as_gather(node: Node) -> tuple[int, int] | None:
    """The axis and the factor."""
    if node.op is not lax.gather_p:
        return None
    numbers = node.params["dimension_numbers"]
    axis = next(iter(numbers.start_index_map), 0)
    if numbers != lax.GatherDimensionNumbers(_others(node, axis), (axis,), (axis,)):
        return None
    return _factor(node.inputs[0], node, node.inputs[1], axis)


def as_scatter(node: Node) -> tuple[int, int] | None:
    if (
        node.op is not lax.scatter_add_p
        or scalar_of(node.inputs[0]) != 0
        or node.dtype.kind in "biuc"
    ):
        return None
    numbers = node.params["dimension_numbers"]
    axis = next(iter(numbers.scatter_dims_to_operand_dims), 0)
    if numbers != lax.ScatterDimensionNumbers(_others(node, axis), (axis,), (axis,)):
        return None
    return _factor(node, node.inputs[2], node.inputs[1], axis)


def _is_plain_window_sum(node: Node) -> bool:
    params, options = node.params, node.origin.options
    return (
        node.op is lax.reduce_window_sum_p
        and bool(options and options.fusion)
        and node.dtype.name in DTYPES
        and not is_dilated(params)
        and not any(map(any, params["padding"]))
    )


def tiling_of(node: Node) -> Shape | None:
    """The window of a sum, if each element is in just one."""
    if not _is_plain_window_sum(node):
        return None
    window = tuple(map(int, node.params["window_dimensions"]))
    is_whole = node.inputs[0].shape == tuple(np.multiply(node.shape, window))
    return window if is_whole and window == tuple(node.params["window_strides"]) else None


def as_window_sum(node: Node) -> tuple[Node, Shape] | None:
    """What it repeats, and by what factors, if each window holds one element among zeros."""
    if not _is_plain_window_sum(node) or {*node.params["window_strides"]} != {1}:
        return None
    spread, window = node.inputs[0], tuple(map(int, node.params["window_dimensions"]))
    if spread.op is not lax.pad_p or not spread.origin.is_open or scalar_of(spread.inputs[1]) != 0:
        return None
    is_even = [*map(tuple, spread.params["padding_config"])] == [(n - 1,) * 3 for n in window]
    return (spread.inputs[0], window) if is_even else None


def repeated_along_all(view: View, factors: Shape) -> View:
    for axis, factor in enumerate(factors):
        view = repeated(view, axis, factor)
    return view


def repeated(view: View, axis: int, factor: int) -> View:
    view, axes = view.split()
    axes[axis] = (*axes[axis], Digit(factor, 0))
    return view.with_axes(axes)
