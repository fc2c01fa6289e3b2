"""Models in Equinox, whose layers are channels-first and take one example."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .linen_models import DTYPE
from .normalised import UNET_WIDTHS, time_features


class _Residual(eqx.Module):
    first: eqx.nn.Conv2d
    second: eqx.nn.Conv2d

    def __init__(self, width: int, key: jax.Array) -> None:
        self.first = eqx.nn.Conv2d(width, width, 3, padding=1, key=key)
        self.second = eqx.nn.Conv2d(width, width, 3, padding=1, key=key)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.second(jax.nn.silu(self.first(x)))


class _Autoencoder(eqx.Module):
    stages: list[tuple[Any, _Residual]]
    head: eqx.nn.ConvTranspose2d

    def __init__(self, key: jax.Array) -> None:
        down, up = eqx.nn.Conv2d, eqx.nn.ConvTranspose2d
        steps = ((down, 3, 64), (down, 64, 128), (down, 128, 256), (up, 256, 128), (up, 128, 64))
        self.stages = [
            (resize(inputs, outputs, 4, 2, padding=1, key=key), _Residual(outputs, key))
            for resize, inputs, outputs in steps
        ]
        self.head = up(64, 3, 4, 2, padding=1, key=key)

    def __call__(self, x: jax.Array) -> jax.Array:
        for resize, block in self.stages:
            x = block(jax.nn.relu(resize(x)))
        return self.head(x)


class _Block(eqx.Module):
    norms: list[eqx.nn.GroupNorm]
    convs: list[eqx.nn.Conv2d]
    time: eqx.nn.Linear
    shortcut: eqx.nn.Conv2d | None

    def __init__(self, inputs: int, width: int, key: jax.Array) -> None:
        self.norms = [eqx.nn.GroupNorm(32, channels) for channels in (inputs, width)]
        self.convs = [_conv(channels, width, key) for channels in (inputs, width)]
        self.time = eqx.nn.Linear(512, width, key=key)
        self.shortcut = None if inputs == width else eqx.nn.Conv2d(inputs, width, 1, key=key)

    def __call__(self, x: jax.Array, embedding: jax.Array) -> jax.Array:
        y = self.convs[0](jax.nn.silu(self.norms[0](x)))
        y = y + self.time(jax.nn.silu(embedding))[:, None, None]
        y = self.convs[1](jax.nn.silu(self.norms[1](y)))
        return y + (self.shortcut(x) if self.shortcut else x)


def _conv(inputs: int, outputs: int, key: jax.Array, stride: int = 1) -> eqx.nn.Conv2d:
    return eqx.nn.Conv2d(inputs, outputs, 3, stride, 1, key=key)


class _DiffusionUNet(eqx.Module):
    """The layers of `normalised.DiffusionUNet`."""

    time: list[eqx.nn.Linear]
    stem: eqx.nn.Conv2d
    down: list[Any]
    middle: list[_Block]
    up: list[Any]
    norm: eqx.nn.GroupNorm
    head: eqx.nn.Conv2d

    def __init__(self, key: jax.Array) -> None:
        self.time = [eqx.nn.Linear(inputs, 512, key=key) for inputs in (128, 512)]
        self.stem, self.down, self.up, skips = _conv(3, 128, key), [], [], [128]
        for level, width in enumerate(UNET_WIDTHS):
            for _ in range(2):
                self.down.append(_Block(skips[-1], width, key))
                skips.append(width)
            if level < len(UNET_WIDTHS) - 1:
                self.down.append(_conv(width, width, key, stride=2))
                skips.append(width)
        self.middle, channels = [_Block(width, width, key) for _ in range(2)], width
        for level, width in reversed(list(enumerate(UNET_WIDTHS))):
            for _ in range(3):
                self.up.append(_Block(channels + skips.pop(), width, key))
                channels = width
            if level:
                self.up.append(_conv(width, width, key))
        self.norm, self.head = eqx.nn.GroupNorm(32, width), _conv(width, 3, key)

    def __call__(self, x: jax.Array, time: jax.Array) -> jax.Array:
        embedding, skips = self.time[1](jax.nn.silu(self.time[0](time))), [self.stem(x)]
        for layer in self.down:
            is_block = isinstance(layer, _Block)
            skips.append(layer(skips[-1], embedding) if is_block else layer(skips[-1]))
        y = self.middle[1](self.middle[0](skips[-1], embedding), embedding)
        for layer in self.up:
            if isinstance(layer, _Block):
                y = layer(jnp.concatenate([y, skips.pop()]), embedding)
            else:
                y = layer(y.repeat(2, 1).repeat(2, 2))
        return self.head(jax.nn.silu(self.norm(y)))


@dataclasses.dataclass(frozen=True)
class EquinoxModel:
    network: Callable[[jax.Array], Any]
    input_shape: tuple[int, ...]
    takes_time: bool = False
    dtype, trains = DTYPE, True

    def parameters(self) -> Any:
        """Their shapes."""
        return jax.eval_shape(self.network, jax.random.key(0))

    def apply(self, training: bool, parameters: Any, x: jax.Array) -> jax.Array:
        times = [time_features(len(x)).astype(DTYPE)] if self.takes_time else []
        return jax.vmap(jax.tree.map(lambda p: p.astype(DTYPE), parameters))(x, *times)


EQUINOX_MODELS = {
    "equinox_autoencoder": EquinoxModel(_Autoencoder, (32, 3, 256, 256)),
    "equinox_diffusion_unet": EquinoxModel(_DiffusionUNet, (64, 3, 64, 64), takes_time=True),
}
