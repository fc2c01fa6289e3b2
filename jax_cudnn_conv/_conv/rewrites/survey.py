"""All the ways to make blocks of a problem. In 3-D there are thousands, so they are outlined as
arrays, and only the promising ones are built."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..problem import Pass, Problem, Role, round_up
from .blocking import Blocking, Cut, blockings
from .blocks import Blocks, lies_in_place
from .outline import Figure, Outline
from .rewrite import swapped

# In strides, where the target is x. Only along the last axis can a block be had without a copy.
_LAST_BLOCKS, _OTHER_BLOCKS = (1, 2, 4, 8, 16, 32), (1, 2, 4)


class Survey:
    """A grid with an axis for the multiples of channels, and then one for each spatial axis."""

    def __init__(
        self, problem: Problem, multiples: Sequence[int], choices: Sequence[Sequence[Blocking]]
    ) -> None:
        self._problem, self._multiples, self._choices = problem, multiples, choices
        self.shape = (len(multiples), *map(len, choices))

    def __getitem__(self, index: int) -> Blocks:
        multiple, *places = map(int, np.unravel_index(index, self.shape))
        axes = [axis[place] for axis, place in zip(self._choices, places, strict=True)]
        return Blocks(self._problem, axes, self._multiples[multiple])

    def _over_axes(self, combine: np.ufunc, figure: Callable[[int, Blocking], Any]) -> Figure:
        each = ([figure(i, b) for b in axis] for i, axis in enumerate(self._choices))
        return functools.reduce(combine.outer, map(np.array, each))

    def _side(self, role: Role, cut_of: Callable[[Blocking], Cut]) -> tuple[Figure, Figure]:
        """The inner channels for one of the outer tensors, and whether it is copied."""
        problem = self._problem
        filled = self._over_axes(np.multiply, lambda _, b: len(cut_of(b).picks))
        filled = filled * (problem.in_channels if role == "x" else problem.out_channels)
        padded = np.stack([round_up(filled, multiple) for multiple in self._multiples])
        stays = self._over_axes(np.logical_and, lambda i, b: lies_in_place(problem, i, cut_of(b)))
        return padded, ~stays | (padded != filled)

    def outline(self) -> Outline:
        problem, swaps, over = self._problem, self._choices[0][0].swaps, self._over_axes
        source, target = swapped("x", swaps), swapped("y", swaps)
        inputs, copies_source = self._side(source, lambda b: b.source)
        outputs, copies_target = self._side(target, lambda b: b.target)
        return Outline(
            groups=problem.groups,
            inputs=inputs,
            outputs=outputs,
            x_positions=problem.batch * over(np.multiply, lambda _, b: float(b.inner.size)),
            y_positions=problem.batch * over(np.multiply, lambda _, b: float(b.inner.out)),
            taps=over(np.multiply, lambda _, b: b.inner.window),
            longest_window=over(np.maximum, lambda _, b: b.inner.window),
            longest_stride=over(np.maximum, lambda _, b: b.inner.stride),
            phases=over(np.multiply, lambda _, b: float(b.inner.stride)),
            longest_dilation=over(np.maximum, lambda _, b: b.inner.dilation),
            keeps_window=over(np.logical_and, lambda _, b: b.inner.window == b.outer.window),
            adds_up=over(np.logical_or, lambda _, b: b.repeats_taps),
            copies={source: copies_source, "w": True, target: copies_target},
            swaps=swaps,
        )


def surveys(pass_: Pass, problem: Problem, multiples: Sequence[int]) -> Iterator[Survey]:
    """With y as the target, and with x."""
    for swaps in (False, True):
        choices = []
        for i, axis in enumerate(problem.axes):
            last = i == problem.rank - 1
            every = (
                blocking
                for block in (_LAST_BLOCKS if last else _OTHER_BLOCKS)
                if block <= axis.out and not (swaps and axis.stride > axis.size)
                for blocking in blockings(axis, swaps, block * axis.stride if swaps else block)
            )
            choices.append([b for b in every if last or b.source.pitch == 1 or b.inner.stride == 1])
        # A result must not be unfolded, or its overlaps would have to be added up.
        if pass_.result == swapped("x", swaps):
            choices = [[b for b in axis if not b.source.overlaps] for axis in choices]
        if all(choices):
            yield Survey(problem, multiples, choices)
