"""What a norm sums over its positions, and the same in plain JAX. ffi/fusion/reduction.h agrees."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._conv.problem import Shape
from .._fusion.activations import Fusable
from .._fusion.epilogue import cast, widest
from .._runtime.custom_call import Attributes

_BY_OUTPUT = ("none", "relu", "relu6", "leaky_relu")


def can_fuse_derivative(activation: Fusable, has_residual: bool) -> bool:
    """The kernels know `jax.nn`'s derivatives. With a residual, they only have the output."""
    is_known = not activation.spelling
    return is_known and (
        not has_residual or (activation.name in _BY_OUTPUT and activation.slope >= 0)
    )


def small_dtype(x: Any) -> np.dtype:
    return widest(x.dtype, np.float32)


def _moments_about(origin: jax.Array, offset: jax.Array, variance: jax.Array) -> list[jax.Array]:
    mean = origin + offset
    return [mean, variance, offset - (mean - origin)]


def merged_moments(
    parts: Sequence[jax.Array], average: Callable[[jax.Array], jax.Array]
) -> list[jax.Array]:
    """Of a whole, from those of its equal parts. `average` is over the parts."""
    mean, variance, *remainder = parts
    rough = average(mean)
    distance = sum(remainder, mean - rough)
    pooled = average(variance + jnp.square(distance))
    return _moments_about(rough, average(distance), pooled) if remainder else [rough, pooled]


@dataclasses.dataclass(frozen=True)
class Reduction:
    """Moments, if it has no activation; or else the sums of the backward pass.

    Those have as known operands x, the centre, scale and shift, and perhaps the output.

    Moments are the mean and the variance. From 32 bits on, x may be as precise as its mean, so they
    also have the remainder that rounding has taken off the mean. Without it, x's gradient would not
    add up to zero, and a weight gradient multiplies that error by the mean of its own input.
    """

    rows: int  # How many leading axes.
    activation: Fusable | None = None
    reads_output: bool = False

    @property
    def known(self) -> int:
        return 0 if self.activation is None else 2 + self.reads_output

    def results(self, x: Any) -> int:
        """How many small arrays it gives for x."""
        return 3 if self.activation is None and x.dtype.itemsize > 2 else 2

    def positions(self, x: Any) -> tuple[int, ...]:
        return tuple(range(self.rows, x.ndim - 1))

    def count(self, x: Any) -> int:
        return math.prod(x.shape[self.rows : -1])

    def small(self, axes: Sequence[Any], stacked: Any) -> tuple[Any, ...]:
        """The sizes of a small array, or anything else that goes by axis, from x's."""
        return (*axes[: self.rows], stacked, axes[-1])

    def flat(self, shape: Shape) -> Shape:
        return math.prod(shape[: self.rows]), math.prod(shape[self.rows : -1]), shape[-1]

    def stack(self, shape: Shape, *parts: jax.Array) -> jax.Array:
        """XLA cancels this against the unstacking that follows."""
        return jnp.concatenate([part.reshape(self.small(shape, 1)) for part in parts], -2)

    def attributes(self, x: Any) -> Attributes:
        common = {"tally": "moments", "tally_rows": self.flat(x.shape)[0]}
        if self.activation is None:
            return common | {"remainders": self.results(x) - 2}
        return common | {
            "tally": "gradient",
            "input_dtype": x.dtype.name,
            "gate": self.activation.name,
            "gate_slope": float(np.float32(self.activation.slope)),
            "reads_output": int(self.reads_output),
        }

    def _unstacked(self, small: jax.Array, x: jax.Array) -> list[jax.Array]:
        return [jnp.expand_dims(part, self.positions(x)) for part in jnp.unstack(small, axis=-2)]

    def moments(self, x: jax.Array) -> jax.Array:
        wide, axes = cast(x, small_dtype(x)), self.positions(x)
        rough = wide.mean(axes)
        deviation = wide - jnp.expand_dims(rough, axes)
        offset = deviation.mean(axes)
        variance = jnp.maximum(jnp.square(deviation).mean(axes) - jnp.square(offset), 0)
        return jnp.stack(_moments_about(rough, offset, variance)[: self.results(x)], -2)

    def _deviation_and_input(self, x: jax.Array, coefficients: jax.Array) -> list[jax.Array]:
        centre, scale, shift, *_ = self._unstacked(coefficients, x)
        deviation = cast(x, coefficients.dtype) - centre
        return [deviation, deviation * scale + shift]

    def affine(self, x: jax.Array, coefficients: jax.Array, *residual: jax.Array) -> jax.Array:
        assert self.activation is not None
        _, z = self._deviation_and_input(x, coefficients)
        return self.activation(sum((cast(term, z.dtype) for term in residual), z))

    def times_derivative(
        self, values: jax.Array, x: jax.Array, coefficients: jax.Array, *y: jax.Array
    ) -> Any:
        """Times the activation's derivative, and unrounded."""
        values = cast(values, coefficients.dtype)
        if not self.activation:
            return values
        z = cast(y[0], values.dtype) if y else self._deviation_and_input(x, coefficients)[1]
        return jax.jvp(self.activation, (z,), (values,))[1]

    def sums(self, values: jax.Array, *known: jax.Array) -> jax.Array:
        cotangent, (deviation, _) = (
            self.times_derivative(values, *known),
            self._deviation_and_input(*known[:2]),
        )
        axes = self.positions(values)
        return jnp.stack([cotangent.sum(axes), (cotangent * deviation).sum(axes)], -2)

    def spread(self, values: jax.Array, small: jax.Array, *known: jax.Array) -> jax.Array:
        """The transpose of `times_derivative` and `sums` together."""
        (level, rate), (deviation, _) = (
            self._unstacked(small, values),
            self._deviation_and_input(*known[:2]),
        )
        return self.times_derivative(cast(values, small.dtype) + level + rate * deviation, *known)
