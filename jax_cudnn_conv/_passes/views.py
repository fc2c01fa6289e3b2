"""Strided views, as NumPy has them. Reshapes, transposes and broadcasts then cost nothing, and
those that undo each other vanish."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from .._conv.problem import Shape
from .._region.pool_window import repeat
from .graph import Graph, Node, Type


class Digit(NamedTuple):
    """A factor of an array's flat index. With a stride of 0, the base is repeated along it."""

    size: int
    stride: int


Digits = tuple[Digit, ...]


def merged(digits: Iterable[Digit]) -> Digits:
    result: list[Digit] = []
    for size, stride in digits:
        if result and result[-1].stride == size * stride:
            result[-1] = Digit(result[-1].size * size, stride)
        elif size > 1:
            result.append(Digit(size, stride))
    return tuple(result)


def by_axis(digits: Digits, shape: Iterable[int]) -> list[Digits] | None:
    """Groups the digits by axis. It returns None if an axis ends within a digit, and does not
    divide it."""
    axes, rest = [], list(reversed(digits))
    for length in shape:
        own = []
        while length > 1:
            size, stride = rest.pop()
            if length % size:
                if size % length:
                    return None
                rest.append(Digit(size // length, stride))
                size, stride = length, stride * (size // length)
            own.append(Digit(size, stride))
            length //= size
        axes.append(tuple(own))
    return axes


def rearrange(x: jax.Array, digits: Digits, shape: Shape) -> jax.Array:
    if len(merged(digits)) <= 1 and x.size == math.prod(shape):
        return lax.reshape(x, shape)
    places = sorted((i for i, d in enumerate(digits) if d.stride), key=lambda i: -digits[i].stride)
    x = lax.transpose(lax.reshape(x, [digits[i].size for i in places]), np.argsort(places).tolist())
    return lax.reshape(lax.broadcast_in_dim(x, [d.size for d in digits], sorted(places)), shape)


class View(NamedTuple):
    graph: Graph
    base: Node
    shape: Shape
    digits: Digits  # From the slowest to the fastest.

    @classmethod
    def of(cls, graph: Graph, node: Node) -> "View":
        return cls(graph, node, node.shape, merged([Digit(node.size, 1)]))

    @property
    def repeats(self) -> bool:
        return not all(digit.stride for digit in self.digits)

    @property
    def is_reshape(self) -> bool:
        return len(self.digits) <= 1 and not self.repeats

    def split(self) -> tuple["View", list[Digits]]:
        """Returns the view, and the digits of each axis. If those do not divide so, it is a view of
        a copy."""
        if (axes := by_axis(self.digits, self.shape)) is not None:
            return self, axes
        return View.of(self.graph, self.value()).split()

    def with_axes(self, axes: Sequence[Digits]) -> "View":
        shape = tuple(math.prod(digit.size for digit in axis) for axis in axes)
        return self._replace(shape=shape, digits=merged(itertools.chain(*axes)))

    def reshape(self, *shape: int) -> "View":
        return self._replace(shape=shape)

    def transpose(self, order: Sequence[int]) -> "View":
        if [i for i in order if self.shape[i] > 1] == [
            i for i, n in enumerate(self.shape) if n > 1
        ]:
            return self.reshape(*(self.shape[i] for i in order))
        view, axes = self.split()
        return view.with_axes([axes[i] for i in order])

    def move_axis(self, source: int, destination: int) -> "View":
        order = list(range(len(self.shape)))
        order.insert(destination % len(order), order.pop(source))
        return self.transpose(order)

    def broadcast(self, shape: Shape, places: Sequence[int] | None = None) -> "View":
        if places is None and shape == self.shape:
            return self
        view, axes = self.split()
        own = dict(zip(places or range(len(axes)), axes, strict=True))
        return view.with_axes([own.get(i) or (Digit(n, 0),) for i, n in enumerate(shape)])

    def shrunk(self) -> "View":
        """The view with a size of 1 on the axes along which it only repeats."""
        if not self.repeats or (axes := by_axis(self.digits, self.shape)) is None:
            return self
        return self.with_axes([axis if any(d.stride for d in axis) else () for axis in axes])

    def aligned_with(self, other: "View") -> "View":
        """Its elements in the order and shape of the base of `other`, which repeats none."""
        if other.is_reshape:
            return self.reshape(*other.base.shape)
        order = sorted(range(len(other.digits)), key=lambda i: -other.digits[i].stride)
        in_digits = self.reshape(*(digit.size for digit in other.digits))
        return in_digits.transpose(order).reshape(*other.base.shape)

    def memory_order(self) -> list[int]:
        """Its axes, from the slowest in the base to the fastest."""
        axes = by_axis(self.digits, self.shape) or [()] * len(self.shape)
        steps = [max((digit.stride for digit in axis), default=0) for axis in axes]
        order = sorted((i for i, step in enumerate(steps) if step), key=lambda i: -steps[i])
        others = [i for i, step in enumerate(steps) if not step]
        places = [i for i, size in enumerate(self.base.shape) if size == 1]
        for i, axis in enumerate(others):
            order.insert(places[i] if len(places) == len(others) else min(axis, 1), axis)
        return order

    def value(self) -> Node:
        base = self.base
        if self.is_reshape and self.shape == base.shape:
            return base
        type_, axes = Type(self.shape, base.dtype), by_axis(self.digits, self.shape)
        factors = tuple(a[-1].size if len(a) > 1 and not a[-1].stride else 1 for a in axes or ())
        if axes and math.prod(factors) > 1:
            small = self.with_axes(
                [a[: len(a) - (f > 1)] for a, f in zip(axes, factors, strict=True)]
            )
            return self.graph.apply(repeat, [small.value()], type_, factors=factors)
        digits = tuple(itertools.chain(*axes)) if axes else self.digits
        return self.graph.apply(rearrange, [base], type_, digits=digits, shape=self.shape)
