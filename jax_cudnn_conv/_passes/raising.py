"""Reads an equation of lax's convolution as the pass that it is."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from .._conv.problem import Pass, Problem, Shape, extent, make_problem, resolve_precision
from .._conv.rewrites.parts import TENSOR_CORE_TERMS
from .graph import Graph, Node, Type
from .views import View

# Swapped axes may also be a forward pass in an odd layout. Read as a weight gradient, that would
# have a window far longer than y.
_MOST_TAPS_PER_POSITION = 16


def _flip(w: jax.Array) -> jax.Array:
    return lax.rev(w, range(w.ndim - 2))


def _flipped(w: View) -> View:
    return View.of(w.graph, w.graph.apply(_flip, [w.value()], Type(w.shape, w.base.dtype)))


def _swap_channels(w: View, groups: int) -> View:
    """Swaps the input and output channels of each group."""
    *window, inputs, outputs = w.shape
    rank, w = len(window), w.reshape(*window, inputs, groups, outputs // groups)
    w = w.transpose((*range(rank), rank + 2, rank + 1, rank))
    return w.reshape(*window, outputs // groups, groups * inputs)


def _subsample(y: jax.Array, strides: Shape) -> jax.Array:
    return lax.slice(y, (0,) * y.ndim, y.shape, (1, *strides, 1))


def _split_off(graph: Graph, node: Node, axis: int) -> int:
    """Into how many parts the transposes and splits that follow a value cut one of its axes."""
    parts = 1
    while (user := graph.only_user(node)) and user.name in ("transpose", "reshape"):
        old, new, node = node.shape, user.shape, user
        places = (i for i in range(len(old)) if new[:i] + new[i + 2 :] == old[:i] + old[i + 1 :])
        if user.name == "transpose":
            axis = user.params["permutation"].index(axis)
        elif len(new) == len(old) + 1:
            place = next(places, len(old))
            parts *= new[place] if place == axis else 1
            axis += place <= axis
        else:
            break
    return parts


class LaxConvolution:
    """`pass_` and `problem` say what it is, and the methods move its arrays to that form."""

    def __init__(self, graph: Graph, node: Node, is_lone: bool) -> None:
        self._node, params = node, node.params
        self._specs = lhs_spec, rhs_spec, _ = params["dimension_numbers"]
        self._counts = params["batch_group_count"], params["feature_group_count"]
        self._groups = groups = math.prod(self._counts)
        names = ("window_strides", "lhs_dilation", "rhs_dilation")
        strides, spread, dilation = (tuple(map(int, params[name])) for name in names)
        (batch, _, *sizes), (outputs, inputs, *window), (_, _, *out) = (
            [each.shape[axis] for axis in spec]
            for each, spec in zip((*node.inputs, node), self._specs, strict=True)
        )
        batch, low = batch // self._counts[0], [low for low, _ in params["padding"]]
        rhs, is_spread = node.inputs[1], any(step > 1 for step in spread)
        # lax reverses the window just before an input gradient.
        is_flipped = rhs.name == "rev" and sorted(rhs.params["dimensions"]) == sorted(rhs_spec[2:])
        # For a weight gradient, it swaps x's batch and feature axes, and slides dy over that.
        too_long = any(
            isinstance(taps, int) and isinstance(n, int) and taps > _MOST_TAPS_PER_POSITION * n
            for taps, n in zip(out, window, strict=True)
        )
        is_swapped = lhs_spec[1] < lhs_spec[0] or self._counts[0] > 1
        self._strides: Shape = ()  # Those that pick from the pass's result.
        # Only a weight gradient's pass keeps a long sum precise. If x is spread out and dy dilated,
        # it takes a pass for each phase, where one input gradient will do for a shorter sum.
        terms, has_both = inputs * math.prod(window), is_spread and set(dilation) != {1}
        is_long_sum = isinstance(terms, int) and terms > TENSOR_CORE_TERMS
        self.spread: Shape = ()  # By which x is spread out, if the problem leaves that out.
        if is_swapped and (is_long_sum or not (has_both or too_long)):
            self.pass_, self._is_adjoint = Pass.WGRAD, is_spread and not has_both
            self.spread = spread if has_both else ()
            batch, inputs, window, out, strides, dilation = (
                inputs,
                batch,
                out,
                window,
                dilation,
                strides,
            )
        elif is_spread or (is_flipped and set(strides) == {1}):
            # Convolving a spread-out input is the input gradient of a strided convolution, which
            # never multiplies the zeros in between.
            self.pass_, self._is_adjoint, self._strides = Pass.DGRAD, True, strides
            out = [extent(n, stride) for n, stride in zip(out, strides, strict=True)]
        else:
            self.pass_, self._is_adjoint = Pass.FPROP, False
        if self._is_adjoint:  # x and y trade places.
            sizes, out, strides, inputs, outputs = (
                out,
                sizes,
                spread,
                outputs // groups,
                groups * inputs,
            )
            low = [extent(k, d) - 1 - lo for k, d, lo in zip(window, dilation, low, strict=True)]
        problem = make_problem(
            batch, (*window, inputs, outputs), groups,
            resolve_precision(params["precision"] or lax.Precision.DEFAULT),
            size=sizes, out=out, stride=strides, dilation=dilation, low=low,
        )  # fmt: skip
        self._is_unflipped = is_flipped and self.pass_ is Pass.DGRAD
        self.sources = node.inputs[0], rhs.inputs[0] if self._is_unflipped else rhs
        self.problem: Problem = dataclasses.replace(
            problem,
            members=self._members(graph),
            transposes=is_lone and sorted(lhs_spec[:2]) == [0, 1],
        ).as_precise_as_xla(rhs.dtype)

    def _members(self, graph: Graph) -> int:
        """lax's `vmap` rule merges its axis into the groups, and splits it off the result."""
        lhs, groups = self._node.inputs[0], self._groups
        if lhs.name != "reshape" or len(lhs.inputs[0].shape) <= len(lhs.shape):
            return 1
        parts = _split_off(graph, self._node, self._specs[2][1])
        return parts if isinstance(parts, int) and parts and groups % parts == 0 else groups

    def operands(self, views: list[View], flip: Callable[[View], View] = _flipped) -> list[View]:
        """Makes the pass's operands, in order, from views of the `sources`."""
        lhs, rhs = views
        (batch, feature, *space), (outputs, inputs, *window), _ = self._specs
        x, w = lhs.transpose((batch, *space, feature)), rhs.transpose((*window, inputs, outputs))
        (size, *sizes, channels), (by_batch, by_feature) = x.shape, self._counts
        if self.pass_ is Pass.WGRAD:
            # lax's batch is the layer's input channels, and its features are the layer's batch.
            rank, batch = len(sizes), self.problem.batch
            x = x.reshape(by_batch, size // by_batch, *sizes, by_feature, batch)
            x = x.transpose((rank + 3, *range(2, rank + 2), 0, rank + 2, 1))
            x, y = x.reshape(batch, *sizes, size * by_feature), w.move_axis(-2, 0)
            return [y, x] if self._is_adjoint else [x, y]
        x = x.reshape(by_batch, size // by_batch, *sizes, channels).move_axis(0, -2)
        x = x.reshape(size // by_batch, *sizes, by_batch * channels)
        if self.pass_ is Pass.FPROP:
            return [x, w]
        return [_swap_channels(w if self._is_unflipped else flip(w), self._groups), x]

    def result(self, y: View) -> View:
        """Makes the equation's result from the pass's."""
        if self.pass_ is Pass.WGRAD:
            y = _swap_channels(_flipped(y), self._groups) if self._is_adjoint else y
            y = y.move_axis(-2, 0)
        batch, feature, *space = self._specs[2]
        order = (batch, *space, feature)
        if math.prod(self._strides) > 1:
            type_: Any = Type(tuple(self._node.shape[axis] for axis in order), y.base.dtype)
            y = View.of(
                y.graph, y.graph.apply(_subsample, [y.value()], type_, strides=self._strides)
            )
        return y.transpose(np.argsort(order).tolist())
