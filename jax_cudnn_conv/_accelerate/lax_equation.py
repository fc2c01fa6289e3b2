"""Reads an equation of lax's convolution as the pass that it is."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from .._conv.problem import Pass, Problem, Role, Shape, extent, make_problem, resolve_precision
from .._conv.xla import adjoint_kernel
from .._fusion.deferred import Deferred, computed
from .._fusion.prologue import Prologue
from .._runtime.options import Options

# Swapped axes may also be a forward pass in an odd layout. Read as a weight gradient, that would
# have a window far longer than y.
_MOST_TAPS_PER_POSITION = 16


@dataclasses.dataclass(frozen=True)
class LaxConvolution:
    equation: JaxprEqn
    options: Options | None = None
    # What the surrounding program can tell: whether it has just reversed the window, as lax does
    # for an input gradient, and how many members of a `vmap` the groups stand for.
    flipped: bool = False
    members: int = 1
    transposes: bool = False  # These two are as in `Problem`.
    hooked: bool = False

    def __call__(
        self, lhs: jax.Array, rhs: jax.Array, prologue: Prologue | None = None
    ) -> Deferred:
        """The equation's own lhs is what the `prologue` would make of this one."""
        lhs_spec, (outputs, inputs, *window), out_spec = self.equation.params["dimension_numbers"]
        x_order, y_order = ((spec[0], *spec[2:], spec[1]) for spec in (lhs_spec, out_spec))
        x, w = jnp.transpose(lhs, x_order), jnp.transpose(rhs, (*window, inputs, outputs))
        out = tuple(self._result.shape[axis] for axis in out_spec[2:])
        run = self._weight_gradient if self._is_weight_gradient(w, out) else self._convolve
        y = run(x, w, out, prologue or Prologue.empty(len(out))).transpose(
            np.argsort(y_order).tolist()
        )
        sharding = self._result.sharding
        return y.reshard(
            sharding if sharding.mesh.explicit_axes else None, out_spec[1], out_spec[0]
        )

    @property
    def _result(self) -> Any:
        return self.equation.outvars[0].aval

    @property
    def _steps(self) -> list[Shape]:
        """The strides, the input's dilation and the window's."""
        names = ("window_strides", "lhs_dilation", "rhs_dilation")
        return [tuple(map(int, self.equation.params[name])) for name in names]

    @property
    def _low(self) -> list[int]:
        return [low for low, _ in self.equation.params["padding"]]

    @property
    def _group_counts(self) -> tuple[int, int]:
        params = self.equation.params
        return params["batch_group_count"], params["feature_group_count"]

    def _defer(
        self,
        prologue: Prologue,
        pass_: Pass,
        batch: int,
        kernel: Shape,
        tensors: dict[Role, jax.Array],
        **per_axis: Any,
    ) -> Deferred:
        """lax's lhs is the first of the `tensors`."""
        precision = resolve_precision(self.equation.params["precision"] or lax.Precision.DEFAULT)
        groups = math.prod(self._group_counts)
        problem: Problem = make_problem(batch, kernel, groups, precision, **per_axis)
        hooked = self.hooked and pass_ is Pass.FPROP  # No bias follows a gradient.
        problem = dataclasses.replace(
            problem, members=self.members, hooked=hooked, transposes=self.transposes
        )
        arrays = {str(role): array for role, array in tensors.items()}
        return prologue.defer(
            next(iter(tensors)), pass_, problem, self._result.dtype, self.options, **arrays
        )

    def _is_weight_gradient(self, w: jax.Array, out: Shape) -> bool:
        """lax swaps x's batch and feature axes for it, and slides y's cotangent over that."""
        batch, feature, *_ = self.equation.params["dimension_numbers"].lhs_spec
        _, spread, dilation = self._steps
        too_long = any(
            isinstance(taps, int) and isinstance(n, int) and taps > _MOST_TAPS_PER_POSITION * n
            for taps, n in zip(out, w.shape, strict=False)
        )
        one_stride = set(spread) <= {1} or set(dilation) == {1}
        return (feature < batch or self._group_counts[0] > 1) and one_stride and not too_long

    def _weight_gradient(
        self, x: jax.Array, y: jax.Array, window: Shape, prologue: Prologue
    ) -> Deferred:
        # lax's batch is the layer's input channels, and its features are the layer's batch.
        counts, batch = self._group_counts, y.shape[-2]
        groups, inputs, sizes = math.prod(counts), x.shape[0] // counts[0], x.shape[1:-1]
        x = x.reshape(counts[0], inputs, *sizes, counts[1], batch)
        x = jnp.moveaxis(x, (-1, 0, -2, 1), (0, -3, -2, -1)).reshape(batch, *sizes, groups * inputs)
        y = jnp.moveaxis(y, -2, 0)
        sizes = tuple(prologue.sizes_of(sizes))
        dilation, spread, strides = self._steps
        if set(spread) <= {1}:
            dw = self._defer(
                prologue, Pass.WGRAD, batch, (*window, inputs, y.shape[-1]), {"x": x, "y": y},
                size=sizes, out=y.shape[1:-1], stride=strides, dilation=dilation, low=self._low,
            ).value()  # fmt: skip
        else:
            # The layer is a transposed one, so x and y trade places.
            adjoint = self._defer(
                prologue, Pass.WGRAD, batch, (*window, y.shape[-1] // groups, x.shape[-1]),
                {"y": x, "x": y},
                size=y.shape[1:-1], out=sizes, stride=spread, dilation=dilation,
                low=_adjoint_low(window, dilation, self._low),
            )  # fmt: skip
            dw = adjoint_kernel(adjoint.value(), groups)
        return computed(jnp.moveaxis(dw, -2, 0))

    def _convolve(self, x: jax.Array, w: jax.Array, out: Shape, prologue: Prologue) -> Deferred:
        if (count := self._group_counts[0]) > 1:
            # Groups of the batch become groups of channels.
            batch, *sizes, channels = x.shape
            x = jnp.moveaxis(x.reshape(count, batch // count, *sizes, channels), 0, -2)
            x = x.reshape(batch // count, *sizes, count * channels)
        strides, spread, dilation = self._steps
        unstrided, sizes = set(strides) == {1}, prologue.sizes_of(x.shape[1:-1])
        if set(spread) <= {1} and not (self.flipped and unstrided and not prologue.upsamples):
            return self._defer(
                prologue, Pass.FPROP, x.shape[0], w.shape, {"x": x, "w": w},
                size=sizes, out=out, stride=strides, dilation=dilation, low=self._low,
            )  # fmt: skip

        # Convolving a spread-out input is the input gradient of a strided convolution, which never
        # multiplies the zeros in between. A stride on top of that picks from its result.
        w = adjoint_kernel(w, math.prod(self._group_counts))
        y = self._defer(
            prologue, Pass.DGRAD, x.shape[0], w.shape, {"y": x, "w": w},
            size=[extent(n, stride) for n, stride in zip(out, strides, strict=True)],
            out=sizes, stride=spread, dilation=dilation,
            low=_adjoint_low(w.shape[:-2], dilation, self._low),
        )  # fmt: skip
        if unstrided:
            return y
        return computed(
            lax.slice(
                y.value("nothing joins a layer with both a stride and an input dilation"),
                (0,) * len(y.shape),
                y.shape,
                (1, *strides, 1),
            )
        )


def _adjoint_low(window: Shape, dilation: Shape, low: list[int]) -> list[int]:
    return [extent(k, d) - 1 - lo for k, d, lo in zip(window, dilation, low, strict=True)]
