"""Checks the bias, the residual and the activation that a user passes, and applies them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._conv.problem import Shape
from .activations import Activation, resolve_activation


def check_and_finish(
    caller: str,
    y: jax.Array,
    bias: ArrayLike | None,
    residual: ArrayLike | None,
    activation: Activation,
    *,
    channel_axis: int,
    operand_dtype: np.dtype,
) -> jax.Array:
    """A term may have the operands' dtype or the result's, and a 16-bit layer's bias float32."""

    def term(name: str, value: ArrayLike | None, shape: Shape, meaning: str) -> jax.Array | None:
        if value is None:
            return None
        value = jnp.asarray(value)
        if value.shape != shape:
            raise ValueError(
                f"{caller}: {name} must have shape {shape}, {meaning}, but has {value.shape}."
            )
        if value.dtype in (y.dtype, operand_dtype):
            return value.astype(y.dtype)
        if name == "bias" and value.dtype == np.float32 and y.dtype in (jnp.float16, jnp.bfloat16):
            return value.astype(np.float32)
        raise TypeError(
            f"{caller}: {name} is {value.dtype} but the result is {y.dtype}. "
            f"Cast it with {name}.astype(jnp.{y.dtype})."
        )

    bias = term("bias", bias, (y.shape[channel_axis],), "one value for each output channel")
    residual = term("residual", residual, y.shape, "that of the result")
    function = resolve_activation(caller, activation)
    z = y
    if bias is not None:
        others = [axis for axis in range(y.ndim) if axis != channel_axis % y.ndim]
        z = (y if bias.dtype == y.dtype else y.astype(bias.dtype)) + jnp.expand_dims(bias, others)
    if residual is not None:
        z = z + (residual if residual.dtype == z.dtype else residual.astype(z.dtype))
    result = function(z)
    return result.astype(y.dtype) if z.dtype != y.dtype and result.dtype == z.dtype else result
