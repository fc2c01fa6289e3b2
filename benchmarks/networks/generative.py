"""Autoencoders and decoders for world models, video and audio, in plain flax.linen."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

from .linen_models import LinenModel, Network


def _doubled(x: jax.Array) -> jax.Array:
    return x.repeat(2, -2).repeat(2, -3)


class WorldModel(Network):
    """It follows DreamerV3's image encoder and decoder."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def conv(x: jax.Array, width: int) -> jax.Array:
            return linen.Conv(width, (5, 5), dtype=self.dtype)(x)

        def norm_and_silu(x: jax.Array) -> jax.Array:
            return linen.silu(linen.RMSNorm(1e-4, dtype=self.dtype)(x))

        widths, colours = (64, 96, 128, 128), x.shape[-1]
        for width in widths:
            batch, rows, columns, _ = x.shape
            x = conv(x, width).reshape(batch, rows // 2, 2, columns // 2, 2, width).max((2, 4))
            x = norm_and_silu(x)
        latent = linen.Dense(1024, dtype=self.dtype)(x.reshape(len(x), -1))
        x = norm_and_silu(linen.Dense(x[0].size, dtype=self.dtype)(latent).reshape(x.shape))
        for width in reversed(widths[:-1]):
            x = norm_and_silu(conv(_doubled(x), width))
        return linen.sigmoid(conv(_doubled(x), colours))


class _ChannelNorm(linen.Module):
    """RMS norm, written as an L2 normalisation of each position."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", linen.initializers.ones, x.shape[-1:])
        wide = x.astype(jnp.float32)
        length = jnp.maximum(jnp.linalg.norm(wide, axis=-1, keepdims=True), 1e-12)
        return (wide / length * math.sqrt(x.shape[-1]) * scale).astype(x.dtype)


class VideoDecoder(Network):
    """It follows Wan's causal VAE, without attention. It decodes a clip in two chunks, and each
    layer carries its last two frames from the one to the other."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def each(layer: Any, chunks: list[jax.Array]) -> list[jax.Array]:
            return [*map(layer, chunks)]

        def causal(chunks: list[jax.Array], width: int) -> list[jax.Array]:
            layer = linen.Conv(width, (3, 3, 3), padding=(0, 1, 1), dtype=self.dtype)
            first, second = chunks
            started = jnp.pad(first, ((0, 0), (2, 0), (0, 0), (0, 0), (0, 0)))
            return each(layer, [started, jnp.concatenate([first[:, -2:], second], 1)])

        def activated(chunks: list[jax.Array]) -> list[jax.Array]:
            return each(linen.silu, each(_ChannelNorm(), chunks))

        def block(chunks: list[jax.Array], width: int) -> list[jax.Array]:
            inner = causal(activated(causal(activated(chunks), width)), width)
            if chunks[0].shape[-1] != width:
                chunks = each(linen.Conv(width, (1, 1, 1), dtype=self.dtype), chunks)
            return [*map(jnp.add, chunks, inner)]

        chunks = causal(jnp.split(x, 2, 1), 384)
        for level, width in enumerate((384, 192, 96)):
            if level == 1:
                chunks = [chunk.repeat(2, 1) for chunk in chunks]
            if level:
                layer = linen.Conv(width, (1, 3, 3), dtype=self.dtype)
                chunks = each(layer, each(_doubled, chunks))
            chunks = block(block(chunks, width), width)
        return jnp.concatenate(causal(activated(chunks), 3), 1)


class _Snake(linen.Module):
    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        alpha = self.param("scale", linen.initializers.ones, x.shape[-1:])
        return x + jnp.sin(alpha * x) ** 2 / (alpha + 1e-9)


class _NormedConv(linen.Module):
    """A convolution with weight norm. A stride makes it a transposed layer."""

    features: int
    window: int
    stride: int = 1
    dilation: int = 1

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape, numbers = (self.window, x.shape[-1], self.features), ("NWC", "WIO", "NWC")
        direction = self.param("kernel", linen.initializers.lecun_normal(), shape)
        length = self.param("scale", linen.initializers.ones, (self.features,))
        w = direction * (length * jax.lax.rsqrt(jnp.sum(direction**2, (0, 1))))
        if self.stride > 1:
            y = jax.lax.conv_transpose(x, w, (self.stride,), "SAME", None, numbers)
        else:
            y = jax.lax.conv_general_dilated(x, w, (1,), "SAME", None, (self.dilation,), numbers)
        return y + self.param("bias", linen.initializers.zeros, (self.features,))


class AudioDecoder(Network):
    """It follows the Descript Audio Codec's decoder, in float32."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = _NormedConv(1536, 7)(x)
        for stride in (8, 8, 4, 2):
            width = x.shape[-1] // 2
            x = _NormedConv(width, 2 * stride, stride)(_Snake()(x))
            for dilation in (1, 3, 9):
                y = _NormedConv(width, 7, dilation=dilation)(_Snake()(x))
                x = x + _NormedConv(width, 1)(_Snake()(y))
        return jnp.tanh(_NormedConv(1, 7)(_Snake()(x)) / 16)


GENERATIVE_MODELS = {
    "world_model": LinenModel(WorldModel, (1024, 64, 64, 3)),
    "video_decoder": LinenModel(VideoDecoder, (1, 4, 48, 48, 16)),
    "audio_decoder": LinenModel(AudioDecoder, (16, 32, 1024), jnp.float32),
}
