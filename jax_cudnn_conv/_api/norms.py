"""`batch_norm` and `group_norm`."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from .._fusion.activations import Activation, Fusable, resolve_activation
from .._norm.primitives import Ends
from .._norm.reduction import Reduction, can_fuse_derivative, small_dtype
from .._runtime.findings import Finding, reporting
from .._runtime.options import current_options
from .arguments import as_int
from .layout import is_channels_first

# From each row's and channel's own mean and variance to those that it is normalised by.
_Pool = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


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
        self.shape, self.x = x.shape, jnp.moveaxis(x, self.axis, -1)

    def vector(self, name: str, value: ArrayLike) -> jax.Array:
        value, shape = jnp.asarray(value), self.x.shape[-1:]
        if value.shape != shape:
            raise ValueError(
                f"{self.caller}: {name} must have shape {shape}, one value for each channel on "
                f"axis {self.axis} of x, but has {value.shape}."
            )
        return value.astype(small_dtype(self.x))

    def run(
        self, rows: int, pool: _Pool, scale: Any, bias: Any, activation: Activation, residual: Any
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        options, x = current_options(), self.x
        how = "" if options.norms else "the option norms is off"
        with reporting(
            Finding(self.caller.replace("_", " "), f"{x.dtype} {self.shape}", not how, how)
        ):
            ends = None if how else Ends(x, rows, options)
            both = ends.moments() if ends else Reduction(rows).moments(x)
            mean, variance = pool(*jnp.unstack(both, axis=-2)[:2])
            y = self.finish(mean, variance, scale, bias, activation, residual, ends)
        return y, mean, variance

    def finish(
        self,
        mean: jax.Array,
        variance: jax.Array,
        scale: Any,
        bias: Any,
        activation: Activation,
        residual: Any,
        ends: Ends | None,
    ) -> jax.Array:
        x, function = self.x, resolve_activation(self.caller, activation)
        if residual is not None:
            if (residual := jnp.asarray(residual)).shape != self.shape:
                raise ValueError(
                    f"{self.caller}: residual must have x's shape, {self.shape}, but has "
                    f"{residual.shape}."
                )
            if residual.dtype != x.dtype:
                raise TypeError(
                    f"{self.caller}: residual is {residual.dtype} but x is {x.dtype}. Cast it with "
                    f"residual.astype(x.dtype)."
                )
            residual = jnp.moveaxis(residual, self.axis, -1)
        with jax.numpy_rank_promotion("allow"):
            factor = lax.rsqrt(variance + jnp.asarray(self.epsilon, variance.dtype))
            factor = factor if scale is None else factor * self.vector("scale", scale)
            shift = jnp.zeros_like(mean) + (0 if bias is None else self.vector("bias", bias))
        if (
            ends
            and isinstance(function, Fusable)
            and can_fuse_derivative(function, residual is not None)
        ):
            y = ends.affine((mean, factor, shift), function, residual, x.dtype)
            return jnp.moveaxis(y, -1, self.axis)
        if ends:
            y = ends.affine((mean, factor, shift), Fusable(), None, x.dtype)
        else:
            spread = [
                jnp.expand_dims(a, range(a.ndim - 1, x.ndim - 1)) for a in (mean, factor, shift)
            ]
            y = ((x.astype(mean.dtype) - spread[0]) * spread[1] + spread[2]).astype(x.dtype)
        return function(jnp.moveaxis(y if residual is None else y + residual, -1, self.axis))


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
        return norm.finish(*given, scale, bias, activation, residual, None), *given
    if mean is not None or variance is not None:
        raise ValueError("batch_norm: give both mean and variance, or neither.")

    def pool(own: jax.Array, variance: jax.Array) -> tuple[jax.Array, jax.Array]:
        if axis_name is None:
            return own, variance
        mean = lax.pmean(own, axis_name)
        return mean, lax.pmean(variance + (own - mean) ** 2, axis_name)

    return norm.run(0, pool, scale, bias, activation, residual)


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

    def pool(*own: jax.Array) -> tuple[jax.Array, jax.Array]:
        means, variances = (a.reshape(len(a), count, channels // count) for a in own)
        pooled = means.mean(2, keepdims=True), (variances.mean(2) + means.var(2))[..., None]
        mean, variance = (jnp.broadcast_to(a, means.shape).reshape(own[0].shape) for a in pooled)
        return mean, variance

    return norm.run(1, pool, scale, bias, activation, residual)[0]
