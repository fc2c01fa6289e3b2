"""`batch_norm` and `group_norm`."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from .._accelerate import accelerate
from .._region.region import wide_dtype
from .activations import Activation, resolve_activation
from .arguments import as_int
from .layout import is_channels_first


def _moments(x: jax.Array, mean_of: Callable[[jax.Array], jax.Array]) -> list[jax.Array]:
    """The variance is taken about the mean, or its terms would cancel."""
    mean = mean_of(x)
    return [mean, mean_of(jnp.square(x - mean))]


class _Norm:
    """One call. Making it checks the arguments that the two functions share."""

    def __init__(self, caller: str, x: ArrayLike, layout: str, epsilon: Any) -> None:
        self.caller, self.epsilon, x = caller, epsilon, jnp.asarray(x)
        if x.ndim < 2:
            raise ValueError(
                f"{caller}: x must have a batch and a channel axis, but has shape {x.shape}."
            )
        if x.dtype.name not in ("float16", "bfloat16", "float32", "float64"):
            raise TypeError(
                f"{caller}: x must be floating-point, in 16 bits or more. Got {x.dtype}."
            )
        if jnp.ndim(epsilon) or not (isinstance(epsilon, jax.core.Tracer) or epsilon >= 0):
            raise ValueError(f"{caller}: epsilon must be a number of at least 0. Got {epsilon!r}.")
        self.axis = 1 if is_channels_first(caller, layout, (1, 2, 3)) else -1
        self.shape, self.dtype = x.shape, x.dtype
        self.x = jnp.moveaxis(x, self.axis, -1).astype(wide_dtype(x.dtype))

    def vector(self, name: str, value: ArrayLike) -> jax.Array:
        value, shape = jnp.asarray(value), self.x.shape[-1:]
        if value.shape != shape:
            raise ValueError(
                f"{self.caller}: {name} must have shape {shape}, one value for each channel on "
                f"axis {self.axis} of x, but has {value.shape}."
            )
        return value.astype(self.x.dtype)

    def finish(
        self,
        mean: jax.Array,
        variance: jax.Array,
        scale: Any,
        bias: Any,
        activation: Activation,
        residual: Any,
    ) -> jax.Array:
        x, function = self.x, resolve_activation(self.caller, activation)
        if residual is not None:
            if (residual := jnp.asarray(residual)).shape != self.shape:
                raise ValueError(
                    f"{self.caller}: residual must have x's shape, {self.shape}, but has "
                    f"{residual.shape}."
                )
            if residual.dtype != self.dtype:
                raise TypeError(
                    f"{self.caller}: residual is {residual.dtype} but x is {self.dtype}. Cast it "
                    f"with residual.astype(x.dtype)."
                )
        with jax.numpy_rank_promotion("allow"):
            factor = lax.rsqrt(variance + jnp.asarray(self.epsilon, variance.dtype))
            z = (x - mean) * (factor if scale is None else factor * self.vector("scale", scale))
            z = jnp.moveaxis(z if bias is None else z + self.vector("bias", bias), -1, self.axis)
        y = function(z if residual is None else z + residual.astype(z.dtype))
        return y.astype(self.dtype) if y.dtype == z.dtype else y


@accelerate
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    epsilon: float = 1e-5,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    layout: str = "NHWC",
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`activation((x - mean) / sqrt(variance + epsilon) * scale + bias + residual)`, by channel.

    Args:
      x: A batch axis, and then any spatial axes and the channels, in the order of `layout`.
      scale, bias: One value for each channel, of any floating-point dtype.
      mean, variance: Running averages to use, as in inference. By default they are the batch's.
      activation: As in `cudnn_conv2d`.
      residual: An array like x.
      axis_name: An axis of `vmap` or `shard_map`, or several, that the batch also lies along.
      layout: "NHWC" for channels last, or "NCHW" for channels on axis 1.

    Returns:
      The result, like x, and the mean and the biased variance that were used, in float32 or more.

    Example:
      >>> y, mean, variance = batch_norm(jnp.ones((2, 8, 8, 16)), activation="relu")
      >>> y.shape, mean.shape
      ((2, 8, 8, 16), (16,))
    """
    norm = _Norm("batch_norm", x, layout, epsilon)
    if mean is not None and variance is not None:
        given = norm.vector("mean", mean), norm.vector("variance", variance)
        return norm.finish(*given, scale, bias, activation, residual), *given
    if mean is not None or variance is not None:
        raise ValueError("batch_norm: give both mean and variance, or neither.")

    def mean_of(terms: jax.Array) -> jax.Array:
        own = terms.mean(range(terms.ndim - 1), keepdims=True)
        return own if axis_name is None else lax.pmean(own, axis_name)

    mean, variance = _moments(norm.x, mean_of)
    return (
        norm.finish(mean, variance, scale, bias, activation, residual),
        mean.ravel(),
        variance.ravel(),
    )


@accelerate
def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    groups: int = 32,
    epsilon: float = 1e-5,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    layout: str = "NHWC",
) -> jax.Array:
    """As `batch_norm`, but with a mean and a variance for each example and group of channels.

    With as many `groups` as channels, it is instance norm. It returns the result alone.

    Example:
      >>> group_norm(jnp.ones((2, 8, 8, 16)), groups=4, activation="silu").shape
      (2, 8, 8, 16)
    """
    norm = _Norm("group_norm", x, layout, epsilon)
    count, channels = as_int(groups) or 0, norm.x.shape[-1]
    if count < 1 or channels % count:
        raise ValueError(
            f"group_norm: groups must be an int that divides the {channels} channels on axis "
            f"{norm.axis} of x. Got {groups!r}."
        )

    def mean_of(terms: jax.Array) -> jax.Array:
        own = terms.mean(range(1, terms.ndim - 1), keepdims=True)
        groups = own.reshape(*own.shape[:-1], count, channels // count)
        return jnp.broadcast_to(groups.mean(-1, keepdims=True), groups.shape).reshape(own.shape)

    mean, variance = _moments(norm.x, mean_of)
    return norm.finish(mean, variance, scale, bias, activation, residual)
