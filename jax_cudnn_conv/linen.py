"""`flax.linen` layers that stand in for Flax's own, and load their checkpoints.

The classes keep Flax's names, because a name is part of the parameters' path and initial values.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

from ._accelerate import accelerate
from ._api import layers
from ._api.activations import Activation
from ._api.arguments import Sizes

__all__ = ["BatchNorm", "Conv", "ConvTranspose", "GroupNorm"]


def _operands(layer: Any, inputs: jax.Array, kernel_channels: tuple[int, ...]) -> Any:
    """Declares the parameters in Flax's order, which their initial values depend on."""
    shape = (*layers.window_of(layer), *kernel_channels)
    kernel = layer.param("kernel", layer.kernel_init, shape, layer.param_dtype)
    bias = None
    if layer.use_bias:
        bias = layer.param("bias", layer.bias_init, (layer.features,), layer.param_dtype)
    return layer.promote_dtype(inputs, layers.masked(layer, kernel), bias, dtype=layer.dtype)


class Conv(linen.Conv):
    """`flax.linen.Conv`, computing `activation(conv(inputs) + bias + residual)`.

    Attributes:
      activation: A name or a function, as in `cudnn_conv2d`.
      upsample: How often each position of the inputs is repeated first, likewise.

    Example:
      >>> layer, x = Conv(32, (3, 3), activation="relu"), jnp.ones((2, 8, 8, 32))
      >>> layer.apply(layer.init(jax.random.key(0), x), x, residual=x).shape
      (2, 8, 8, 32)
    """

    activation: Activation = None
    upsample: Sizes = 1

    @accelerate
    @linen.compact
    def __call__(self, inputs: jax.Array, *, residual: jax.Array | None = None) -> jax.Array:
        if self.conv_general_dilated or self.conv_general_dilated_cls:
            # The user's own convolution, a quantised one say, runs as it would in Flax.
            y = super().__call__(layers.upsampled(self, inputs))
            return layers.finish(self, y, None, residual)
        layers.check_input(self, inputs)
        channels = (inputs.shape[-1] // self.feature_group_count, self.features)
        x, kernel, bias = _operands(self, inputs, channels)
        return layers.finish(self, layers.convolve(self, x, kernel), bias, residual)


class ConvTranspose(linen.ConvTranspose):
    """`flax.linen.ConvTranspose`, with the `activation` and `residual` of `Conv`."""

    activation: Activation = None

    @accelerate
    @linen.compact
    def __call__(self, inputs: jax.Array, *, residual: jax.Array | None = None) -> jax.Array:
        layers.check_input(self, inputs)
        channels = (inputs.shape[-1], self.features)
        x, kernel, bias = _operands(self, inputs, channels[:: -1 if self.transpose_kernel else 1])
        return layers.finish(self, layers.convolve_transposed(self, x, kernel), bias, residual)


class BatchNorm(linen.BatchNorm):
    """`flax.linen.BatchNorm`, computing `activation(norm(x) + residual)`.

    Example:
      >>> layer, x = BatchNorm(False, activation="relu"), jnp.ones((2, 8, 8, 32))
      >>> variables = layer.init(jax.random.key(0), x)
      >>> layer.apply(variables, x, residual=x, mutable="batch_stats")[0].shape
      (2, 8, 8, 32)
    """

    activation: Activation = None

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


class GroupNorm(linen.GroupNorm):
    """`flax.linen.GroupNorm`, with the `activation` and `residual` of `BatchNorm`."""

    activation: Activation = None

    @accelerate
    def __call__(
        self, x: jax.Array, *, mask: jax.Array | None = None, residual: jax.Array | None = None
    ) -> jax.Array:
        return layers.after_norm(self, super().__call__(jnp.asarray(x), mask=mask), residual)
