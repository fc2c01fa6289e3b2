"""`flax.nnx` layers that stand in for Flax's own, and load their checkpoints."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from ._accelerate import accelerate
from ._api import layers
from ._api.activations import Activation
from ._api.arguments import Sizes

__all__ = ["BatchNorm", "Conv", "ConvTranspose", "GroupNorm"]


def _operands(layer: Any, inputs: jax.Array) -> Any:
    layers.check_input(layer, inputs, layer.in_features)
    kernel = layers.masked(layer, layer.kernel[...])
    bias = None if layer.bias is None else layer.bias[...]
    return layer.promote_dtype((inputs, kernel, bias), dtype=layer.dtype)


class Conv(nnx.Conv):
    """`flax.nnx.Conv`, computing `activation(conv(inputs) + bias + residual)`.

    Args:
      activation: A name or a function, as in `cudnn_conv2d`.
      upsample: How often each position of the inputs is repeated first, likewise. The other
        arguments are Flax's.

    Example:
      >>> layer = Conv(32, 32, (3, 3), activation="relu", rngs=nnx.Rngs(0))
      >>> x = jnp.ones((2, 8, 8, 32))
      >>> layer(x, residual=x).shape
      (2, 8, 8, 32)
    """

    def __init__(
        self, *args: Any, activation: Activation = None, upsample: Sizes = 1, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.activation, self.upsample = activation, upsample

    @accelerate
    def __call__(
        self, inputs: jax.Array, out_sharding: Any = None, *, residual: jax.Array | None = None
    ) -> jax.Array:
        if self.conv_general_dilated is not lax.conv_general_dilated:
            # The user's own convolution, a quantised one say, runs as it would in Flax.
            y = super().__call__(layers.upsampled(self, inputs), out_sharding)
            return layers.finish(self, y, None, residual)
        x, kernel, bias = _operands(self, inputs)
        return layers.finish(self, layers.convolve(self, x, kernel, out_sharding), bias, residual)


class ConvTranspose(nnx.ConvTranspose):
    """`flax.nnx.ConvTranspose`, with the `activation` and `residual` of `Conv`."""

    def __init__(self, *args: Any, activation: Activation = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation

    @accelerate
    def __call__(self, inputs: jax.Array, *, residual: jax.Array | None = None) -> jax.Array:
        x, kernel, bias = _operands(self, inputs)
        return layers.finish(self, layers.convolve_transposed(self, x, kernel), bias, residual)


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, computing `activation(norm(x) + residual)`.

    Example:
      >>> layer, x = BatchNorm(32, activation="relu", rngs=nnx.Rngs(0)), jnp.ones((2, 8, 8, 32))
      >>> layer(x, residual=x).shape
      (2, 8, 8, 32)
    """

    def __init__(self, *args: Any, activation: Activation = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation

    @accelerate
    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        y = super().__call__(jnp.asarray(x), use_running_average, mask=mask)
        return layers.after_norm(self, y, residual)


class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, with the `activation` and `residual` of `BatchNorm`."""

    def __init__(self, *args: Any, activation: Activation = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation

    @accelerate
    def __call__(
        self, x: jax.Array, *, mask: jax.Array | None = None, residual: jax.Array | None = None
    ) -> jax.Array:
        return layers.after_norm(self, super().__call__(jnp.asarray(x), mask=mask), residual)
