"""Blocks with a batch, group or instance norm in plain JAX, each drawn from a seed."""

import dataclasses
import random

import jax
import jax.numpy as jnp
from jax import lax

from .drawn_layer import DrawnLayer, Shape

_GROUPS = 4


@dataclasses.dataclass(frozen=True)
class DrawnNorm:
    """A layer, its norm, and then an activation or a second layer."""

    layer: DrawnLayer
    norm: str
    residual: bool
    activation: str | None  # If there is none, silu and the second layer follow.
    kind = "norm"

    @property
    def dtype(self) -> str:
        return self.layer.dtype

    @property
    def fan_in(self) -> int:
        return self.layer.fan_in

    @property
    def shapes(self) -> list[Shape]:
        """The shapes of x, both kernels, the scale and the bias."""
        x, w = self.layer.shapes
        return [x, w, w, (self.layer.outputs,), (self.layer.outputs,)]

    def __call__(self, x: jax.Array, *parameters: jax.Array) -> jax.Array:
        y = self.before_activation(x, *parameters)
        return getattr(jax.nn, self.activation)(y) if self.activation else y

    def before_activation(self, x: jax.Array, *parameters: jax.Array) -> jax.Array:
        first, second, scale, bias = parameters
        y = self.layer(x, first)
        groups = _GROUPS if self.norm == "group" else y.shape[-1]
        split = y.astype(jnp.float32).reshape(*y.shape[:-1], groups, -1)
        axes = (*range(self.norm != "batch", y.ndim - 1), y.ndim)
        centred = split - split.mean(axes, keepdims=True)
        normal = (centred * lax.rsqrt(split.var(axes, keepdims=True) + 1e-5)).reshape(y.shape)
        scale, bias = (lax.expand_dims(p, range(y.ndim - 1)) for p in (scale, bias))
        y = (normal * scale + bias).astype(x.dtype)
        y = y + x if self.residual else y
        return y if self.activation else self.layer(jax.nn.silu(y), second)

    def __str__(self) -> str:
        x, w = self.layer.shapes
        after = ["residual"] if self.residual else []
        after.append(self.activation or "silu, and another layer")
        return (
            f"{self.norm} norm after {self.layer.kind} {self.dtype} x{x} w{w}, {', '.join(after)}"
        )


def draw_norm(seed: int) -> DrawnNorm:
    rng = random.Random(seed)
    rank, channels = rng.choices((1, 2, 3), (1, 4, 1))[0], rng.choice((8, 20, 32, 48, 64, 96, 128))
    sizes = tuple(rng.randint(5, (1000, 40, 10)[rank - 1]) for _ in range(rank))
    kind = rng.choice(("dense", "dense", "depthwise"))
    layer = DrawnLayer(
        kind, rng.randint(1, 8), sizes, channels, channels,
        window=rng.choice((1, 3, 3) if kind == "dense" else (3, 5)),
        groups=1 if kind == "dense" else channels,
        dtype=rng.choice(("bfloat16", "bfloat16", "float16", "float32")),
    )  # fmt: skip
    norm = rng.choice(("batch", "batch", "group", "instance"))
    return DrawnNorm(layer, norm, rng.random() < 0.4, rng.choice((None, None, "relu", "silu")))
