"""Sums of a view. A view that has lost some of its digits stands for the sum over those."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from .._conv.problem import Shape
from .._region.primitive import Devices
from .._region.region import DTYPES, wide_dtype
from .._region.select import sum_obstacle
from .._runtime.options import Options
from .graph import Graph, Node, Type
from .views import Digit, View, by_axis, merged


def position_sums(*factors: jax.Array, by_example: bool, **_: Any) -> jax.Array:
    """Sums the product over the positions, in float32 or more, and keeps the axes."""
    first, *others = (factor.astype(wide_dtype(factor.dtype)) for factor in factors)
    terms = math.prod(others, start=first)
    return terms.sum(range(by_example, terms.ndim - 1), keepdims=True)


def small_type(whole: Node | Type, by_example: bool) -> Type:
    shape = (whole.shape[0] if by_example else 1, *[1] * (len(whole.shape) - 2), whole.shape[-1])
    return Type(shape, wide_dtype(whole.dtype))


def sum_windows(x: jax.Array, factors: Shape) -> jax.Array:
    """The transpose of `repeat`."""
    sizes = [(n // f, f) for n, f in zip(x.shape, factors, strict=True)]
    return sum_anywhere(
        x, sum(sizes, ()), tuple(range(1, 2 * x.ndim, 2)), tuple(n for n, _ in sizes)
    )


def max_windows(x: jax.Array, factors: Shape) -> jax.Array:
    sizes = [(n // f, f) for n, f in zip(x.shape, factors, strict=True)]
    return lax.reduce_max(lax.reshape(x, sum(sizes, ())), tuple(range(1, 2 * x.ndim, 2)))


def sum_anywhere(x: jax.Array, sizes: Shape, axes: tuple[int, ...], shape: Shape) -> jax.Array:
    total = lax.reduce_sum(lax.reshape(x, sizes).astype(wide_dtype(x.dtype)), axes)
    return lax.reshape(total, shape).astype(x.dtype)


def convert_element_type(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """By this name, the other stages know it for a cast."""
    return x.astype(dtype)


def summed_over(view: View, axes: Sequence[int]) -> View | None:
    own = by_axis(view.digits, view.shape)
    if own is None or view.repeats:
        return None
    return view.with_axes([digits for i, digits in enumerate(own) if i not in axes])


def _without(view: View, base: Node, gone: Sequence[Digit]) -> View:
    """The same view of a base from which those digits are gone."""

    def stride(digit: Digit) -> int:
        return digit.stride // math.prod(d.size for d in gone if d.stride < digit.stride)

    return view._replace(base=base, digits=merged(Digit(d.size, stride(d)) for d in view.digits))


def _missing(view: View) -> list[Digit]:
    gaps, reached = [], 1
    for size, stride in (*sorted(view.digits, key=lambda d: d.stride), (1, view.base.size)):
        if stride > reached:
            gaps.append(Digit(stride // reached, reached))
        reached = size * stride
    return gaps


def _over_positions(view: View, options: Options | None, devices: Devices) -> View:
    """If the view is summed over all of the base's positions, takes that part of its sum."""
    base = view.base
    if not options or len(base.shape) < 2:
        return view
    channels, example = base.shape[-1], base.size // base.shape[0]
    for gap in _missing(view):
        end = gap.size * gap.stride
        if channels % gap.stride or end % example or end == channels:
            continue
        by_example = end < base.size
        # After a pass, sums are restated even if XLA is to take them. Elsewhere they need a kernel.
        obstacle = sum_obstacle(base.shape, base.dtype, by_example, options)
        is_restated = base.anchor and options.norms and base.dtype.name in (*DTYPES, "float64")
        if devices.mode.obstacle or (obstacle and not is_restated):
            break
        sums = view.graph.apply(
            position_sums, [base], small_type(base, by_example),
            by_example=by_example, options=options, devices=devices,
        )  # fmt: skip
        return _without(view, sums, [Digit(base.size // sums.size, channels)])
    return view


def reduced(view: View, op: Any, options: Options | None) -> View | None:
    """A plain view of the sums or the maxima, as `op` has them, over the digits that this one has
    lost. There is none for maxima that are not over windows."""
    base, graph, gone = view.base, view.graph, _missing(view)
    if not gone:
        return view
    digits = tuple(sorted((*view.digits, *gone), key=lambda digit: -digit.stride))

    def is_gone(digit: Digit) -> bool:
        return any(d.stride <= digit.stride < d.size * d.stride for d in gone)

    axes = by_axis(digits, base.shape) or [(digit,) for digit in digits]
    shape = tuple(math.prod(d.size for d in axis if not is_gone(d)) for axis in axes)
    flat, type_ = [digit for axis in axes for digit in axis], Type(shape, base.dtype)
    are_windows = all(sorted(map(is_gone, axis)) == [*map(is_gone, axis)] for axis in axes)
    if are_windows and [math.prod(d.size for d in axis) for axis in axes] == [*base.shape]:
        factors = tuple(old // new for old, new in zip(base.shape, shape, strict=True))
        total = graph.apply(op, [base], type_, factors=factors)
    elif op is sum_windows:
        summed = tuple(i for i, digit in enumerate(flat) if is_gone(digit))
        sizes = tuple(digit.size for digit in flat)
        total = graph.apply(sum_anywhere, [base], type_, sizes=sizes, axes=summed, shape=shape)
    else:
        return None
    # A position's statistics keep their tensor's axes, so that one region can compute both.
    is_by_position = shape == (*base.shape[:-1], 1) and math.prod(shape[1:]) > 1
    total.anchor = base.anchor or (options if is_by_position else None)
    return _without(view, total, gone)


def cast(graph: Graph, node: Node, dtype: np.dtype) -> Node:
    if node.dtype == dtype:
        return node
    result = graph.apply(convert_element_type, [node], Type(node.shape, dtype), dtype=dtype)
    result.anchor = node.anchor
    return result


def complete(view: View, dtype: np.dtype, options: Options | None, devices: Devices) -> View:
    """A plain view of the sum that this one stands for."""
    total = reduced(_over_positions(view, options, devices), sum_windows, options)
    assert total is not None
    return total._replace(base=cast(view.graph, total.base, dtype))
