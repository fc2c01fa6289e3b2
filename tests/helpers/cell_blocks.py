"""What stands between two layers and runs in a region that goes by cells, as people write it."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import linen
from jax import lax

from .support import channels_last, normal


def _flax(layer):
    def apply(x, scale):
        parameters = {"scale": scale} | ({"bias": -scale} if layer is linen.LayerNorm else {})
        return linen.silu(layer(dtype=x.dtype).apply({"params": parameters}, x))

    return apply


def _l2(x, scale):
    length = jnp.linalg.norm(x.astype("float32"), axis=-1, keepdims=True)
    return (x / jnp.maximum(length, 1e-12) * scale[None, None, None]).astype(x.dtype)


def _channels_first(x, scale):
    x = x.transpose(0, 3, 1, 2)
    factor = lax.rsqrt(jnp.mean(jnp.square(x.astype("float32")), 1, keepdims=True) + 1e-3)
    return (x * (factor * scale[None, :, None, None])).astype(x.dtype).transpose(0, 2, 3, 1)


def _tokens(x, scale):
    return _flax(linen.LayerNorm)(x.reshape(len(x), -1, x.shape[-1]), scale).reshape(x.shape)


def in_tiles(x):
    return x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1)


def _padded(mode, x, _):
    return jnp.pad(jnp.tanh(x), ((0, 0), (1, 2), (3, 0), (0, 0)), mode)


def _cached(x, scale):
    frames = jnp.broadcast_to(scale.astype(x.dtype), (len(x), 2, *x.shape[2:]))
    return jnp.concatenate([frames, _l2(x, scale)], 1)


# Each with the instructions that it needs, in the forward pass and in the gradient.
BETWEEN = {
    "rms norm": (_flax(linen.RMSNorm), "channel_sum", "channel_sum"),
    "layer norm": (_flax(linen.LayerNorm), "channel_sum", "channel_sum"),
    "l2 norm": (_l2, "channel_sum", "channel_sum"),
    "channels first": (_channels_first, "channel_sum", "channel_sum"),
    "tokens": (_tokens, "channel_sum", "channel_sum"),
    "softmax": (lambda x, _: jax.nn.softmax(x), "channel_max", "channel_sum"),
    "max by reshape": (lambda x, _: in_tiles(x).max((2, 4)), "window_max", "repeat"),
    "max pool": (lambda x, _: linen.max_pool(x, (3, 3), (2, 2), "SAME"), "window_winner", "spread"),
    "mean by reshape": (lambda x, _: in_tiles(jnp.tanh(x)).mean((2, 4)), "window_sum", "repeat"),
    "average pool": (
        lambda x, _: linen.avg_pool(jnp.tanh(x), (2, 2), (2, 2)),
        "window_sum",
        "repeat",
    ),
    **{
        mode: (partial(_padded, mode), "pad", "folded")
        for mode in ("wrap", "reflect", "symmetric", "edge")
    },
    "cached frames": (_cached, "pad", "folded"),
}


def two_layers(between, x, w, scale):
    def conv(x):
        return lax.conv_general_dilated(
            x, w.astype(x.dtype), (1, 1), "SAME", None, None, channels_last(2)
        )

    return conv(between(conv(x), scale))


def draw(rng, dtype="float32", shape=(4, 28, 26, 24)):
    """The first layer's results are whole numbers, so that taps tie alike in every precision."""
    w = rng.integers(-1, 2, (1, 2, shape[-1], shape[-1])).astype("float32") / 4
    return jnp.asarray(rng.integers(-2, 3, shape), dtype), w, normal(rng, shape[-1:])
