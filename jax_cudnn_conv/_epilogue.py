"""What follows the convolution: activation(y + bias + residual)."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

Activation = str | Callable[[jax.Array], jax.Array] | None

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "leaky_relu": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jax.nn.tanh,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "gelu_exact": partial(jax.nn.gelu, approximate=False),
}


def resolve_activation(caller: str, activation: Activation) -> Callable[[jax.Array], jax.Array]:
    if activation is None:
        return lambda y: y
    if callable(activation):
        return activation
    if isinstance(activation, str) and activation in _ACTIVATIONS:
        return _ACTIVATIONS[activation]
    raise ValueError(
        f"{caller}: activation must be None, a function, or one of {', '.join(_ACTIVATIONS)}. "
        f"Got {activation!r}."
    )


def apply_epilogue(
    caller: str,
    y: jax.Array,
    bias: ArrayLike | None,
    residual: ArrayLike | None,
    activation: Activation,
    *,
    channel_axis: int,
    operand_dtype: np.dtype,
) -> jax.Array:
    """The bias and the residual may have the operands' dtype or the result's."""

    def term(name: str, value: ArrayLike, shape: tuple[int, ...], meaning: str) -> jax.Array:
        value = jnp.asarray(value)
        if value.shape != shape:
            raise ValueError(
                f"{caller}: {name} must have shape {shape}, {meaning}, but has {value.shape}."
            )
        if value.dtype not in (y.dtype, operand_dtype):
            raise TypeError(
                f"{caller}: {name} is {value.dtype} but the result is {y.dtype}. "
                f"Cast it with {name}.astype(jnp.{y.dtype})."
            )
        return value.astype(y.dtype)

    if bias is not None:
        channels = y.shape[channel_axis]
        shape = [1] * y.ndim
        shape[channel_axis] = channels
        y = y + term("bias", bias, (channels,), "one value for each output channel").reshape(shape)
    if residual is not None:
        y = y + term("residual", residual, y.shape, "that of the result")
    return resolve_activation(caller, activation)(y)
