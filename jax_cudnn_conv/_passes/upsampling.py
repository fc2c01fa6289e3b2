"""Nearest upsampling by a whole factor as `jax.image.resize` has it: a gather, or its transpose."""

import numpy as np
from jax import lax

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


def repeated(view: View, axis: int, factor: int) -> View:
    view, axes = view.split()
    axes[axis] = (*axes[axis], Digit(factor, 0))
    return view.with_axes(axes)
