"""Whole models in flax.linen."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

DTYPE = jnp.bfloat16
# The width, the number of blocks and the stride.
_MOBILENET_STAGES = (
    (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1),
)  # fmt: skip


class Network(linen.Module):
    training: bool
    dtype: Any = DTYPE

    @linen.nowrap
    def conv(
        self,
        x: jax.Array,
        features: int,
        window: int,
        stride: int = 1,
        *,
        activation: Callable[[jax.Array], jax.Array] | None = None,
        residual: jax.Array | None = None,
        kind: str = "Conv",
        **fields: Any,
    ) -> jax.Array:
        rank = x.ndim - 2
        geometry = (features, (window,) * rank, (stride,) * rank)
        y = getattr(linen, kind)(*geometry, dtype=self.dtype, **fields)(x)
        y = y if residual is None else y + residual
        return activation(y) if activation else y

    @linen.nowrap
    def normalised(self, x: jax.Array, *geometry: int, **fields: Any) -> jax.Array:
        y = self.conv(x, *geometry, use_bias=False, **fields)
        return linen.BatchNorm(not self.training, dtype=self.dtype)(y)


def _dense(x: jax.Array, features: int) -> jax.Array:
    return linen.Dense(features, dtype=x.dtype)(x)


def _layer_norm(x: jax.Array) -> jax.Array:
    return linen.LayerNorm(dtype=x.dtype)(x)


class ResNet50(Network):
    deepened: int = 1  # Times as many blocks.

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = linen.max_pool(jax.nn.relu(self.normalised(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
        for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for block in range(blocks * self.deepened):
                stride = 2 if block == 0 and width > 64 else 1
                y = jax.nn.relu(self.normalised(x, width, 1))
                y = jax.nn.relu(self.normalised(y, width, 3, stride))
                y = self.normalised(y, 4 * width, 1)
                x = jax.nn.relu(y + (x if block else self.normalised(x, 4 * width, 1, stride)))
        return _dense(x.mean((1, 2)), 1000)


class ConvNeXtT(Network):
    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = _layer_norm(self.conv(x, 96, 4, 4))
        for width, blocks in ((96, 3), (192, 3), (384, 9), (768, 3)):
            if width > 96:
                x = self.conv(_layer_norm(x), width, 2, 2)
            for block in range(blocks):
                y = _layer_norm(self.conv(x, width, 7, feature_group_count=width))
                y = _dense(jax.nn.gelu(_dense(y, 4 * width)), width)
                scale = self.param(
                    f"scale_{width}_{block}", linen.initializers.ones, (1, 1, 1, width)
                )
                x = x + scale.astype(self.dtype) * y
        return _dense(_layer_norm(x.mean((1, 2))), 1000)


class MobileNetV2(Network):
    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = jax.nn.relu6(self.normalised(x, 32, 3, 2))
        for width, blocks, stride in _MOBILENET_STAGES:
            for block in range(blocks):
                y = x if width == 16 else jax.nn.relu6(self.normalised(x, 6 * x.shape[-1], 1))
                inner = y.shape[-1]
                y = self.normalised(y, inner, 3, 1 if block else stride, feature_group_count=inner)
                y = self.normalised(jax.nn.relu6(y), width, 1)
                x = x + y if block else y
        return _dense(jax.nn.relu6(self.normalised(x, 1280, 1)).mean((1, 2)), 1000)


class UNet(Network):
    """A U-Net of any rank. It halves the size three times."""

    width: int = 64

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def twice(x: jax.Array, features: int) -> jax.Array:
            for _ in range(2):
                x = self.conv(x, features, 3, activation=jax.nn.relu)
            return x

        skips, outputs, halve = [], x.shape[-1], (2,) * (x.ndim - 2)
        for level in range(3):
            skips.append(twice(x, self.width << level))
            x = linen.max_pool(skips[-1], halve, halve)
        x = twice(x, self.width << 3)
        for skip in reversed(skips):
            x = self.conv(x, skip.shape[-1], 2, 2, kind="ConvTranspose")
            x = twice(jnp.concatenate([skip, x], -1), skip.shape[-1])
        return self.conv(x, outputs, 1)


class Vocoder(Network):
    """It follows HiFi-GAN's generator, with one of its three residual blocks in each stage."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        leaky = partial(jax.nn.leaky_relu, negative_slope=0.1)
        x = self.conv(x, 512, 7)
        for factor in (8, 8, 2, 2):
            width = x.shape[-1] // 2
            x = self.conv(leaky(x), width, 2 * factor, factor, kind="ConvTranspose")
            for dilation in (1, 3, 5):
                y = self.conv(leaky(x), width, 3, kernel_dilation=dilation, activation=leaky)
                x = self.conv(y, width, 3, residual=x)
        return self.conv(leaky(x), 1, 7, activation=jnp.tanh)


class ConformerModules(Network):
    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        for _ in range(6):
            y = jax.nn.glu(self.conv(_layer_norm(x), 2 * width, 1))
            y = jax.nn.silu(self.normalised(y, width, 31, feature_group_count=width))
            x = self.conv(y, width, 1, residual=x)
        return x


@dataclasses.dataclass(frozen=True)
class LinenModel:
    network: Callable[[bool, Any], Network]
    input_shape: tuple[int, ...]
    dtype: Any = DTYPE
    trains: bool = True

    def parameters(self) -> Any:
        """Their shapes."""
        x = jax.ShapeDtypeStruct(self.input_shape, self.dtype)
        return jax.eval_shape(self.network(False, self.dtype).init, jax.random.key(0), x)

    def apply(self, training: bool, parameters: Any, x: jax.Array) -> jax.Array:
        network = self.network(training, self.dtype)
        return network.apply(parameters, x, mutable="batch_stats")[0]  # type: ignore[return-value]


LINEN_MODELS = {
    "resnet50": LinenModel(ResNet50, (128, 224, 224, 3)),
    "resnet50_f32": LinenModel(ResNet50, (128, 224, 224, 3), jnp.float32),
    "convnext_t": LinenModel(ConvNeXtT, (128, 224, 224, 3)),
    "mobilenet_v2": LinenModel(MobileNetV2, (128, 224, 224, 3)),
    "unet2d": LinenModel(UNet, (16, 256, 256, 3)),
    "unet3d": LinenModel(partial(UNet, width=32), (2, 96, 96, 96, 1)),
    "vocoder": LinenModel(Vocoder, (16, 128, 80)),
    "conformer": LinenModel(ConformerModules, (32, 1024, 512)),
}
