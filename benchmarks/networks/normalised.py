"""Models whose time goes largely on what stands next to a convolution, in plain flax.linen."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

from .linen_models import LinenModel, Network

UNET_WIDTHS = (128, 128, 256, 256)


def _conv(x: jax.Array, features: int, window: int = 3, stride: int = 1) -> jax.Array:
    rank = x.ndim - 2
    return linen.Conv(features, (window,) * rank, stride, window // 2, dtype=x.dtype)(x)


def _norm_and_silu(x: jax.Array) -> jax.Array:
    return linen.silu(linen.GroupNorm(32, dtype=x.dtype)(x))


def _block(x: jax.Array, width: int, embedding: jax.Array | None = None) -> jax.Array:
    y = _conv(_norm_and_silu(x), width)
    if embedding is not None:
        y = y + linen.Dense(width, dtype=x.dtype)(linen.silu(embedding))[:, None, None]
    y = _conv(_norm_and_silu(y), width)
    return y + (x if x.shape[-1] == width else _conv(x, width, 1))


def _upsample(x: jax.Array) -> jax.Array:
    batch, height, width, channels = x.shape
    return _conv(jax.image.resize(x, (batch, 2 * height, 2 * width, channels), "nearest"), channels)


def time_features(count: int) -> jax.Array:
    """Each example has a time step of its own."""
    angles = jnp.outer(jnp.arange(count), 1e-4 ** jnp.linspace(0, 1, 64))
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)


def _time_embedding(count: int, dtype: Any) -> jax.Array:
    hidden = linen.silu(linen.Dense(512, dtype=dtype)(time_features(count)))
    return linen.Dense(512, dtype=dtype)(hidden)


class DiffusionUNet(Network):
    """A diffusion U-Net without attention."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        embedding = _time_embedding(len(x), self.dtype)
        widths, skips = UNET_WIDTHS, [_conv(x, 128)]
        for level, width in enumerate(widths):
            for _ in range(2):
                skips.append(_block(skips[-1], width, embedding))
            if level < len(widths) - 1:
                skips.append(_conv(skips[-1], width, stride=2))
        y = _block(_block(skips[-1], widths[-1], embedding), widths[-1], embedding)
        for level, width in reversed(list(enumerate(widths))):
            for _ in range(3):
                y = _block(jnp.concatenate([y, skips.pop()], -1), width, embedding)
            y = _upsample(y) if level else y
        return _conv(_norm_and_silu(y), x.shape[-1])


class FilmUNet(Network):
    """A diffusion U-Net whose time embedding scales and shifts each block's second norm. It has
    dropout, average pooling and one attention block."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        embedding = linen.silu(_time_embedding(len(x), self.dtype))
        keys = iter(jax.random.split(jax.random.key(x[0, 0, 0, 0].astype(int)), 32))

        def block(x: jax.Array, width: int) -> jax.Array:
            y = linen.GroupNorm(32, dtype=x.dtype)(_conv(_norm_and_silu(x), width))
            film = linen.Dense(2 * width, dtype=x.dtype)(embedding)[:, None, None]
            scale, shift = jnp.split(film, 2, -1)
            y = linen.silu(y * (1 + scale) + shift)
            y = linen.Dropout(0.1, deterministic=not self.training)(y, rng=next(keys))
            return _conv(y, width) + (x if x.shape[-1] == width else _conv(x, width, 1))

        skips = [_conv(x, 128)]
        for level, width in enumerate(UNET_WIDTHS):
            for _ in range(2):
                skips.append(block(skips[-1], width))
            if level < len(UNET_WIDTHS) - 1:
                skips.append(linen.avg_pool(skips[-1], (2, 2), (2, 2)))
        y = block(skips[-1], UNET_WIDTHS[-1])
        tokens = linen.GroupNorm(32, dtype=x.dtype)(y).reshape(len(y), -1, y.shape[-1])
        y = y + linen.MultiHeadAttention(4, dtype=x.dtype)(tokens).reshape(y.shape)
        y = block(y, UNET_WIDTHS[-1])
        for level, width in reversed(list(enumerate(UNET_WIDTHS))):
            for _ in range(3):
                y = block(jnp.concatenate([y, skips.pop()], -1), width)
            y = _upsample(y) if level else y
        return _conv(_norm_and_silu(y), x.shape[-1])


class VAEDecoder(Network):
    """It follows Stable Diffusion's decoder, without attention."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = _conv(x, 512)
        for level, (width, blocks) in enumerate(((512, 5), (512, 3), (256, 3), (128, 3))):
            x = _upsample(x) if level else x
            for _ in range(blocks):
                x = _block(x, width)
        return _conv(_norm_and_silu(x), 3)


class InstanceNormUNet(Network):
    """It follows nnU-Net."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def twice(x: jax.Array, width: int, stride: int = 1) -> jax.Array:
            for step in (stride, 1):
                x = linen.leaky_relu(linen.InstanceNorm(dtype=self.dtype)(_conv(x, width, 3, step)))
            return x

        skips = [twice(x, 32)]
        for width in (64, 128, 256):
            skips.append(twice(skips[-1], width, 2))
        y = skips.pop()
        for skip in reversed(skips):
            y = linen.ConvTranspose(skip.shape[-1], (2, 2, 2), (2, 2, 2), dtype=self.dtype)(y)
            y = twice(jnp.concatenate([y, skip], -1), skip.shape[-1])
        return _conv(y, x.shape[-1], 1)


class Impala(Network):
    """Its encoder, in float32."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in (16, 32, 32):
            x = linen.max_pool(linen.Conv(width, (3, 3))(x), (3, 3), (2, 2), "SAME")
            for _ in range(2):
                y = linen.Conv(width, (3, 3))(linen.relu(x))
                x = x + linen.Conv(width, (3, 3))(linen.relu(y))
        return linen.relu(linen.Dense(256)(linen.relu(x).reshape(len(x), -1)))


class AlphaZero(Network):
    """A network for Go on a board of 9 x 9. It returns the policy's logits, and then the value."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def norm_and_relu(x: jax.Array) -> jax.Array:
            return linen.relu(linen.BatchNorm(not self.training)(x))

        def head(x: jax.Array, channels: int) -> jax.Array:
            return norm_and_relu(linen.Conv(channels, (1, 1))(x)).reshape(len(x), -1)

        x = linen.Conv(128, (3, 3))(x)
        for _ in range(6):
            y = linen.Conv(128, (3, 3))(norm_and_relu(x))
            x = x + linen.Conv(128, (3, 3))(norm_and_relu(y))
        x = norm_and_relu(x)
        policy = linen.Dense(x.shape[1] * x.shape[2] + 1)(head(x, 2))
        value = jnp.tanh(linen.Dense(1)(linen.relu(linen.Dense(128)(head(x, 1)))))
        return jnp.concatenate([policy, value], -1)


NORMALISED_MODELS = {
    "diffusion_unet": LinenModel(DiffusionUNet, (64, 64, 64, 3)),
    "diffusion_unet_f32": LinenModel(DiffusionUNet, (64, 64, 64, 3), jnp.float32),
    "diffusion_unet_film": LinenModel(FilmUNet, (64, 64, 64, 3)),
    "vae_decoder": LinenModel(VAEDecoder, (4, 64, 64, 4), trains=False),
    "unet3d_instance_norm": LinenModel(InstanceNormUNet, (2, 96, 96, 96, 1)),
    "impala": LinenModel(Impala, (2048, 64, 64, 3), jnp.float32),
    "alphazero": LinenModel(AlphaZero, (4096, 9, 9, 17), jnp.float32),
}
