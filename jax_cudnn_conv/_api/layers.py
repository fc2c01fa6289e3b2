"""What the linen and nnx layers compute. Both name their fields alike, so either can be `layer`."""

from typing import Any

import jax
import jax.numpy as jnp

from .._conv.problem import Shape
from .._conv.xla import channels_last
from .._passes.views import repeat
from .activations import resolve_activation
from .arguments import as_int, per_axis
from .drop_ins import conv_general_dilated, conv_transpose
from .geometry import window_extents
from .layout import one_batch_axis
from .padding import LAX_NAMES, Padding, parse_padding, resolve_padding
from .terms import check_and_finish


def window_of(layer: Any) -> Shape:
    size = layer.kernel_size
    return tuple(size) if as_int(size) is None else (int(size),)


def check_input(layer: Any, x: jax.Array, channels: int | None = None) -> None:
    """`channels` is what the layer was built for, if it is built already."""
    caller, rank = type(layer).__name__, len(window_of(layer))
    groups = getattr(layer, "feature_group_count", 1)
    if x.ndim < rank + 1:
        raise ValueError(
            f"{caller}: with kernel_size={layer.kernel_size}, the input must have {rank} spatial "
            f"axes and then its channels, but has shape {x.shape}."
        )
    if channels not in (None, x.shape[-1]):
        raise ValueError(
            f"{caller}: in_features={channels}, but the input of shape {x.shape} has "
            f"{x.shape[-1]} channels on its last axis."
        )
    if groups < 1 or x.shape[-1] % groups:
        raise ValueError(
            f"{caller}: feature_group_count={groups} must divide the {x.shape[-1]} input channels."
        )


def masked(layer: Any, kernel: jax.Array) -> jax.Array:
    if layer.mask is None:
        return kernel
    if layer.mask.shape != kernel.shape:
        raise ValueError(
            f"{type(layer).__name__}: mask must have the kernel's shape, {kernel.shape}, but has "
            f"{layer.mask.shape}."
        )
    return kernel * layer.mask


def finish(layer: Any, y: jax.Array, bias: jax.Array | None, residual: Any) -> jax.Array:
    """Like the inputs, the bias and the residual are cast to the dtype that the layer computes."""
    bias, residual = (None if a is None else jnp.asarray(a, y.dtype) for a in (bias, residual))
    return check_and_finish(
        type(layer).__name__, y, bias, residual, layer.activation,
        channel_axis=-1, operand_dtype=y.dtype,
    )  # fmt: skip


def after_norm(layer: Any, y: jax.Array, residual: Any) -> jax.Array:
    caller = type(layer).__name__
    if residual is not None and jnp.shape(residual) != y.shape:
        raise ValueError(
            f"{caller}: residual must have x's shape, {y.shape}, but has {jnp.shape(residual)}."
        )
    y = y if residual is None else y + jnp.asarray(residual, y.dtype)
    return resolve_activation(caller, layer.activation)(y)


def _steps(layer: Any, field: str) -> Shape:
    value = getattr(layer, field, None)  # A layer that was pickled may be older than the field.
    return per_axis(
        type(layer).__name__, field, 1 if value is None else value, len(window_of(layer))
    )


def upsampled(layer: Any, x: jax.Array) -> jax.Array:
    factors = (*_steps(layer, "upsample"), 1)
    return repeat(x, (1,) * (x.ndim - len(factors)) + factors)


def convolve(layer: Any, x: jax.Array, kernel: jax.Array, out_sharding: Any = None) -> jax.Array:
    rank = kernel.ndim - 2
    x, batch_shape = one_batch_axis(upsampled(layer, x), rank)
    strides, dilation = _steps(layer, "strides"), _steps(layer, "kernel_dilation")
    spread = _steps(layer, "input_dilation")
    padding = parse_padding(type(layer).__name__, layer.padding, rank)
    if padding not in LAX_NAMES:
        pads = resolve_padding(padding, x.shape[1:-1], window_extents(kernel, dilation), strides)
        x, padding = (pads.copy(x), "VALID") if pads.mode else (x, pads.pairs)
    y = conv_general_dilated(
        x, kernel, strides, padding, spread, dilation, channels_last(rank),
        layer.feature_group_count,
        precision=layer.precision,
        preferred_element_type=getattr(layer, "preferred_element_type", None),
        out_sharding=out_sharding,
    )  # fmt: skip
    return y.reshape((*batch_shape, *y.shape[1:]))


def convolve_transposed(layer: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    caller, rank = type(layer).__name__, kernel.ndim - 2
    x, batch_shape = one_batch_axis(x, rank)
    strides = _steps(layer, "strides")
    padding = parse_padding(caller, layer.padding, rank)
    if isinstance(padding, str) and padding not in ("SAME", "VALID", "CIRCULAR"):
        raise ValueError(
            f"{caller}: padding must be SAME, VALID, CIRCULAR or explicit. Got {layer.padding!r}."
        )
    y = conv_transpose(
        x, kernel, strides, "VALID" if padding == "CIRCULAR" else padding,
        _steps(layer, "kernel_dilation"), channels_last(rank), layer.transpose_kernel,
        layer.precision, layer.preferred_element_type,
    )  # fmt: skip
    if padding == "CIRCULAR":
        # What overhangs the period wraps around. Flax puts an odd position at the low end only
        # when it transposes the kernel.
        overhang = [y.shape[1 + i] - x.shape[1 + i] * strides[i] for i in range(rank)]
        lows = [(total + bool(layer.transpose_kernel)) // 2 for total in overhang]
        pairs = tuple((low, total - low) for low, total in zip(lows, overhang, strict=True))
        y = Padding(pairs, "wrap").fold(y)
    return y.reshape((*batch_shape, *y.shape[1:]))
