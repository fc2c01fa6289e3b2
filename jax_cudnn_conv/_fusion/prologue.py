"""What precedes a convolution and can become part of its problem: upsampling, and then zeros."""

import dataclasses
import math

import jax
import numpy as np
from jax import lax

from .._conv.problem import Axis, Pass, Problem, Role, Shape
from .._conv.xla import adjoint_kernel
from .._runtime.options import Options, current_options
from .._runtime.x64 import x64_for
from .deferred import Deferred, defer
from .epilogue import widest

_FLOPS_PER_BYTE = 250  # In 16 bits, on an H100.
_LAUNCH_BYTES = 1 << 20  # Moving so few is lost in the time of a launch.
_MOST_TAPS = 512
_AS_WIDE_AS_SUMS = ("bfloat16", "float32", "float64")  # They have the range of their accumulators.


@dataclasses.dataclass(frozen=True)
class Prologue:
    """Both fields go by spatial axis."""

    factors: Shape  # How often each position is repeated.
    zeros: tuple[tuple[int, int], ...]

    @classmethod
    def empty(cls, rank: int) -> "Prologue":
        return cls((1,) * rank, ((0, 0),) * rank)

    @property
    def upsamples(self) -> bool:
        return math.prod(self.factors) > 1

    def parts(self) -> tuple[str, ...]:
        upsampling = f"nearest upsampling by {'x'.join(map(str, self.factors))}"
        return (upsampling,) * self.upsamples + ("zero padding",) * any(map(any, self.zeros))

    def after(self, earlier: "Prologue") -> "Prologue":
        pairs = zip(self.zeros, earlier.zeros, self.factors, strict=True)
        return Prologue(
            tuple(a * b for a, b in zip(self.factors, earlier.factors, strict=True)),
            tuple((own[0] + f * old[0], own[1] + f * old[1]) for own, old, f in pairs),
        )

    def sizes_of(self, source: Shape) -> list[int]:
        """Of what the convolution would be given."""
        return [n * f + sum(z) for n, f, z in zip(source, self.factors, self.zeros, strict=True)]

    def _obstacle(
        self,
        pass_: Pass,
        problem: Problem,
        dtype: np.dtype,
        result_dtype: np.dtype,
        options: Options,
    ) -> str:
        """Why the layer would be less precise or no faster with the upsampling inside, if so."""
        grown = [axis for axis, f in zip(problem.axes, self.factors, strict=True) if f > 1]
        if not grown:
            return ""
        if not options.rewrites:
            return "the options forbid rewrites"
        if pass_ is not Pass.FPROP or max(problem.along("stride")) > 1:
            return "the layer is strided or transposed"
        if any(axis.dilation > 1 for axis in grown):
            return "the layer is dilated"
        if dtype.name not in _AS_WIDE_AS_SUMS:
            return f"a sum of taps could overflow {dtype}"
        if result_dtype != dtype:
            return f"a sum of taps would be rounded to {dtype}, and the result is {result_dtype}"
        if problem.groups > 1 and not problem.is_depthwise:
            return "a transposed layer with groups is slow"
        sizes = (*problem.shape("x"), *problem.shape("w"))
        if any(map(jax.export.is_symbolic_dim, sizes)) or problem.is_empty:
            return "a size is symbolic or zero"
        merged = self._transposed(problem)
        spared = 2 * problem.elements("x") + (problem.flops - merged.flops) / _FLOPS_PER_BYTE / 2
        added = 5 * merged.elements("w") - _LAUNCH_BYTES / dtype.itemsize
        if merged.taps > _MOST_TAPS or added > spared:
            return "adding up the kernel's taps would take longer than that saves"
        return ""

    def _transposed(self, problem: Problem) -> Problem:
        """Repeating is spreading out and then a box filter, which merges with the kernel. The layer
        becomes the input gradient of this problem."""
        axes = []
        for axis, factor, zeros in zip(problem.axes, self.factors, self.zeros, strict=True):
            low = (axis.window - 1) * axis.dilation - axis.low - zeros[0]
            source = (axis.size - sum(zeros)) // factor
            axes.append(
                Axis(axis.out, axis.window + factor - 1, source, factor, axis.dilation, low)
            )
        return dataclasses.replace(
            problem, in_channels=problem.out_channels, out_channels=problem.in_channels,
            axes=tuple(axes), hooked=False,
        )  # fmt: skip

    def _merged_kernel(self, w: jax.Array) -> jax.Array:
        total = w.astype(widest(w, np.float32))
        for axis, factor in enumerate(self.factors):
            ends = [[(0, 0, 0)] * w.ndim for _ in range(factor)]
            for shift, edges in enumerate(ends):
                edges[axis] = (shift, factor - 1 - shift, 0)
            first, *others = (lax.pad(total, np.zeros((), total.dtype), edges) for edges in ends)
            total = sum(others, first) if others else total
        # Fused with the transpose after it, the sum takes several times as long as the two apart.
        return lax.optimization_barrier(total.astype(w.dtype))

    def defer(
        self,
        role: Role,
        pass_: Pass,
        problem: Problem,
        dtype: np.dtype,
        options: Options | None = None,
        **tensors: jax.Array,
    ) -> Deferred:
        """`defer` for a tensor `role` that has yet to go through this."""
        options = options or current_options()
        if obstacle := self._obstacle(
            pass_, problem, tensors[role].dtype, np.dtype(dtype), options
        ):
            tensors[role] = repeat(tensors[role], (1, *self.factors, 1))
            padding = dataclasses.replace(self, factors=(1,) * problem.rank)
            result = padding.defer(role, pass_, problem, dtype, options, **tensors)
            return result.noting(left_out=f"nearest upsampling: {obstacle}")
        if self.upsamples:
            with x64_for(tensors["w"]):
                w = adjoint_kernel(self._merged_kernel(tensors["w"]), problem.groups)
            result = defer(
                Pass.DGRAD, self._transposed(problem), dtype, options, y=tensors["x"], w=w
            )
        else:
            axes = tuple(
                dataclasses.replace(a, size=a.size - low - high, low=a.low + low)
                if role == "x"
                else dataclasses.replace(a, out=a.out - low - high, low=a.low - low * a.stride)
                for a, (low, high) in zip(problem.axes, self.zeros, strict=True)
            )
            result = defer(
                pass_, dataclasses.replace(problem, axes=axes), dtype, options, **tensors
            )
        return result.noting(*self.parts())


def repeat(x: jax.Array, factors: Shape) -> jax.Array:
    """Nearest upsampling, with a factor for each axis. Its gradient is a plain sum."""
    if math.prod(factors) == 1:
        return x
    pairs = [(size, f)[: 1 + (f > 1)] for size, f in zip(x.shape, factors, strict=True)]
    places = np.cumsum([0, *map(len, pairs)])[:-1].tolist()
    return lax.broadcast_in_dim(x, sum(pairs, ()), places).reshape(list(map(math.prod, pairs)))
