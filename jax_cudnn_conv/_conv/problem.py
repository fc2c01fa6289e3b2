"""The normal form of a convolution, which every entry point is reduced to.

With x as (batch, spatial..., channels), w as (spatial..., in, out) and y like x, a problem stands
for the trilinear form

    sum of  x[n, p * stride + r * dilation - low, c] * w[r, c, k] * y[n, p, k]

within each group, where x is zero outside its bounds. A pass is its derivative by one of the three
tensors, computed from the other two.
"""

import dataclasses
import enum
import math
import os
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jax import core, export, lax

from .._runtime.jax_private import canonicalize_precision

Role = Literal["x", "w", "y"]
Shape = tuple[int, ...]
ROLES: tuple[Role, ...] = ("x", "w", "y")


class Pass(enum.Enum):
    """A pass, by the tensor that it computes."""

    FPROP = "y"
    DGRAD = "x"
    WGRAD = "w"

    @property
    def result(self) -> Role:
        return self.value

    @property
    def operands(self) -> tuple[Role, ...]:
        return tuple(role for role in ROLES if role != self.result)

    def __str__(self) -> str:
        return self.name.lower()


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def extent(window: int, dilation: int) -> int:
    """How many positions a dilated window spans."""
    return (window - 1) * dilation + 1 if window != 0 else 0


@dataclasses.dataclass(frozen=True)
class Axis:
    """One spatial axis: the sizes of x, w and y along it, and how they line up."""

    size: int
    window: int
    out: int
    stride: int
    dilation: int
    low: int

    @property
    def least_high(self) -> int:
        """How far the last window reaches past x; negative if it stops short."""
        reach = (self.out - 1) * self.stride + extent(self.window, self.dilation)
        return reach - self.low - self.size

    @property
    def high(self) -> int:
        """Of the high paddings that give `out`, the one nearest to even padding."""
        least = self.least_high
        return core.min_dim(core.max_dim(self.low, least), least + self.stride - 1)


def count_links(axis: Axis, spread: int = 1) -> int:
    """How many pairs of a tap and a position of y meet an element of x, rather than padding or one
    of the zeros by which x is `spread` out."""
    (few, step), (many, stride) = sorted([(axis.window, axis.dilation), (axis.out, axis.stride)])
    links, length = 0, extent(axis.size, spread)
    for shift in range(-axis.low, few * step - axis.low, step):
        inside = range(max(-(shift // stride), 0), min(-((shift - length) // stride), many))
        starts = (i for i in inside[:spread] if (i * stride + shift) % spread == 0)
        links += sum(len(range(i, inside.stop, spread)) for i in starts)
    return links


@dataclasses.dataclass(frozen=True)
class Problem:
    batch: int
    groups: int
    in_channels: int  # of one group
    out_channels: int  # of one group
    axes: tuple[Axis, ...]
    precision: Any  # in lax's canonical form
    members: int = 1  # how many equal runs of the groups stand for the members of a `vmap`
    transposes: bool = False  # whether x and y are transposed for it alone, from channels-first

    def shape(self, role: Role) -> Shape:
        if role == "x":
            return (self.batch, *self.along("size"), self.groups * self.in_channels)
        if role == "w":
            return (*self.along("window"), self.in_channels, self.groups * self.out_channels)
        return (self.batch, *self.along("out"), self.groups * self.out_channels)

    def elements(self, role: Role) -> int:
        return math.prod(self.shape(role))

    def along(self, field: str) -> Shape:
        """One field of every axis."""
        return tuple(getattr(axis, field) for axis in self.axes)

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def taps(self) -> int:
        return math.prod(self.along("window"))

    @property
    def flops(self) -> int:
        """The FLOPs of any one pass. As XLA counts them for its own: two for a product, none for
        padding."""
        pairs = self.batch * self.groups * self.in_channels * self.out_channels
        return 2 * pairs * math.prod(map(count_links, self.axes))

    @property
    def is_depthwise(self) -> bool:
        """Whether each group has one channel on one side."""
        return self.in_channels == 1 or (self.out_channels == 1 and self.groups > 1)

    @property
    def is_matrix_product(self) -> bool:
        return self.taps == self.groups == max(self.along("stride")) == 1

    @property
    def has_plain_groups(self) -> bool:
        """Whether cuDNN's fast engines read the groups where they lie."""
        width = self.in_channels
        return self.groups == 1 or (width == self.out_channels and width >= 4 and 128 % width == 0)

    @property
    def is_empty(self) -> bool:
        return any(0 in self.shape(role) for role in ROLES)

    def as_precise_as_xla(self, dtype: np.dtype) -> "Problem":
        """Forbids TF32 for operands of that dtype where XLA would not use it. It comes before any
        `vmap` or rewrite, which make more channels of a thin layer."""
        channels = (self.in_channels, self.out_channels)
        if dtype != np.float32 or not self.uses_tensor_cores(dtype):
            return self
        # Either side may be the layer's input, as a transposed layer is an input gradient here.
        is_thin = not any(map(export.is_symbolic_dim, channels)) and (
            max(channels) < 8 or (self.rank == 3 and min(channels) < 4)
        )
        if is_thin or os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() == "0":
            return dataclasses.replace(self, precision=(lax.Precision.HIGHEST,) * 2)
        return self

    def uses_tensor_cores(self, dtype: np.dtype) -> bool:
        """Whether a floating-point dtype may, at this precision."""
        tf32 = isinstance(self.precision, tuple) and lax.Precision.HIGHEST not in self.precision
        return dtype.itemsize == 2 or (dtype.itemsize == 4 and tf32)

    def __str__(self) -> str:
        parts = [f"{role}{self.shape(role)}" for role in ROLES]
        parts += [
            f"{f}={self.along(f)}" for f in ("stride", "dilation") if set(self.along(f)) - {1}
        ]
        parts.append(f"low padding={self.along('low')}")
        if self.groups != 1:
            parts.append(f"groups={self.groups}")
        return " ".join(parts)


def make_problem(
    batch: int, kernel: Shape, groups: int, precision: Any, **per_axis: Sequence[int]
) -> Problem:
    """`kernel` is the shape of w, and `per_axis` holds the other fields of `Axis`."""
    axes = tuple(
        Axis(window=window, **{field: values[i] for field, values in per_axis.items()})
        for i, window in enumerate(kernel[:-2])
    )
    return Problem(batch, groups, kernel[-2], kernel[-1] // groups, axes, precision)


def resolve_precision(precision: lax.PrecisionLike) -> Any:
    """Fixes the precision at trace time, as lax does, with `jax.default_matmul_precision`."""
    return canonicalize_precision(precision) or (lax.Precision.DEFAULT,) * 2


def is_default(precision: Any) -> bool:
    """Takes a problem's precision, or that in an equation of one of lax's products."""
    return precision in (None, (lax.Precision.DEFAULT,) * 2)
