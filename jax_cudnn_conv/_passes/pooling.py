"""Gives max pooling a gradient that gathers, where XLA's scatters."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from .._region.pool_window import (
    MOST_OVERLAP,
    WINNER,
    Axes,
    Axis,
    is_dilated,
    largest,
    spread,
    winner,
)
from .._sharding.explicit import cuts_of
from .graph import Node, Stage, Type
from .notes import Finding

_MOST_TAPS = 32


def axes_of(shape: Any, params: dict[str, Any]) -> Axes:
    names = ("window_dimensions", "window_strides", "padding")
    return tuple(
        Axis(size, int(taps), int(stride), int(low), int(high))
        for size, taps, stride, (low, high) in zip(shape, *(params[n] for n in names), strict=True)
    )


def _obstacle(node: Node) -> str:
    equation, options = node.origin.equation, node.origin.options
    x: Any = equation.invars[-1].aval
    axes = axes_of(x.shape, equation.params)
    pooled = [axis for axis in axes if axis != Axis(axis.size)]
    if options and not options.fusion:
        return "the option fusion is off"
    if is_dilated(node.params):
        return "it is dilated"
    if any(min(axis.low, axis.high) < 0 for axis in pooled):
        return "its padding crops"
    if any(cuts and axis in pooled for axis, cuts in zip(axes, cuts_of(x), strict=True)):
        return "a pooled axis is sharded"
    if math.prod(axis.window for axis in axes) > _MOST_TAPS:
        return f"its window has over {_MOST_TAPS} taps"
    if math.prod(axis.overlap for axis in axes) > MOST_OVERLAP:
        return f"over {MOST_OVERLAP} windows share a position, so a scatter does less work"
    return ""


def _is_pooling(node: Node) -> bool:
    return (
        node.op in (lax.reduce_window_max_p, lax.select_and_scatter_add_p)
        and bool(node.origin.options and node.origin.is_open)
        and node.params.get("select_prim", lax.ge_p) is lax.ge_p
        and jnp.issubdtype(node.dtype, jnp.floating)
        and node.dtype.itemsize > 1
    )


class Pooling(Stage):
    def applies(self) -> bool:
        found = [node for node in self.old.nodes if _is_pooling(node)]
        self._with_gradient = {
            (node.inputs[1], axes_of(node.shape, node.params))
            for node in found
            if node.op is lax.select_and_scatter_add_p
        }
        return bool(found)

    def visit(self, node: Node) -> Node | None:
        if not _is_pooling(node):
            return None
        x = node.inputs[-1]
        written: Any = node.origin.equation
        axes, is_forward = axes_of(x.shape, node.params), node.op is lax.reduce_window_max_p
        if (obstacle := _obstacle(node)) or (x, axes) not in self._with_gradient:
            result = self.copy(node)
        elif is_forward:
            result = self.new.apply(largest, [self.made[x]], Type(node.shape, x.dtype), axes=axes)
            # The winners then have their place in the program beside the maxima.
            self.new.apply(winner, [self.made[x]], Type(node.shape, WINNER), axes=axes)
        else:
            y = self.made[node.inputs[0]]
            winners = self.new.apply(winner, [self.made[x]], Type(y.shape, WINNER), axes=axes)
            result = self.new.apply(spread, [winners, y], Type(x.shape, x.dtype), axes=axes)
        if is_forward:
            window, strides = (
                tuple(written.params[f"window_{n}"]) for n in ("dimensions", "strides")
            )
            shapes = f"{x.dtype} {written.invars[0].aval.shape} window={window} stride={strides}"
            how = obstacle or "a byte for each window lets the gradient gather"
            result.note = Finding("max pooling", shapes, not obstacle, how)
        return result
