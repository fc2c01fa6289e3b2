"""Makes channels of the pixels within a stride of the last axis, where that is a mere reshape."""

import dataclasses

import jax

from ..problem import Axis, Problem, Role
from .rewrite import Rewrite


def has_whole_strides(problem: Problem) -> bool:
    """Whether x, its padding and the window all fall into whole strides, with no tap to fill in."""
    last = problem.axes[-1]
    is_whole = not any(length % last.stride for length in (last.size, last.window, last.low))
    return is_whole and last.stride > 1 and last.dilation == problem.groups == 1


class SpaceToDepth(Rewrite):
    def __init__(self, outer: Problem) -> None:
        *others, last = outer.axes
        step = last.stride
        merged = Axis(last.size // step, last.window // step, last.out, 1, 1, last.low // step)
        self.outer = outer
        self.inner = dataclasses.replace(
            outer, in_channels=step * outer.in_channels, axes=(*others, merged)
        )

    def __str__(self) -> str:
        return "space to depth"

    def enter(self, role: Role, array: jax.Array) -> jax.Array:
        return array.reshape(self.inner.shape(role))
