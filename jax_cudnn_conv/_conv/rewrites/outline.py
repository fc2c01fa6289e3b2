"""The figures by which rewrites are judged, for one of them or for thousands at once."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..problem import ROLES, Problem, Role
from .rewrite import Rewrite, swapped

Figure = Any  # A number, or an array with one for each rewrite. All broadcast together.


@dataclasses.dataclass(frozen=True)
class Outline:
    """First those of the inner problem, and then those that a `Rewrite` has too."""

    groups: Figure
    inputs: Figure
    outputs: Figure
    x_positions: Figure  # In the whole batch.
    y_positions: Figure
    taps: Figure
    longest_window: Figure
    longest_stride: Figure
    phases: Figure  # The product of the strides.
    longest_dilation: Figure
    keeps_window: Figure
    adds_up: Figure
    copies: Mapping[Role, Figure]
    swaps: bool = False
    stack: int = 1

    @property
    def steps(self) -> Figure:
        """A step is one tap at one position of y, in one group."""
        return 1.0 * self.groups * self.y_positions * self.taps

    def elements(self, role: Role) -> Figure:
        if role == "w":
            return 1.0 * self.groups * self.taps * self.inputs * self.outputs
        if role == "x":
            return 1.0 * self.groups * self.x_positions * self.inputs
        return 1.0 * self.groups * self.y_positions * self.outputs

    def moved(self, outer: Problem, role: Role) -> Figure:
        """About how many elements a copy of the outer problem's tensor moves."""
        return np.maximum(
            self.stack * self.elements(swapped(role, self.swaps)), outer.elements(role)
        )


def outline_of(rewrite: Rewrite) -> Outline:
    inner = rewrite.inner
    window, strides = inner.along("window"), inner.along("stride")
    return Outline(
        groups=inner.groups,
        inputs=inner.in_channels,
        outputs=inner.out_channels,
        x_positions=inner.batch * math.prod(inner.along("size")),
        y_positions=inner.batch * math.prod(inner.along("out")),
        taps=math.prod(window),
        longest_window=max(window),
        longest_stride=max(strides),
        phases=math.prod(strides),
        longest_dilation=max(inner.along("dilation")),
        keeps_window=window == rewrite.outer.along("window"),
        adds_up=rewrite.adds_up,
        copies={role: rewrite.copies(role) for role in ROLES},
        swaps=rewrite.swaps,
        stack=rewrite.stack,
    )
