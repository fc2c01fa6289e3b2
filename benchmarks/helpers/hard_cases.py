"""Layers that tempt the rules into a choice that is slower than XLA."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp

from jax_cudnn_conv._cli.check.drawn_layer import DrawnLayer


@dataclasses.dataclass(frozen=True)
class Contest:
    name: str
    function: Callable[..., jax.Array]
    shapes: Sequence[tuple[int, ...]]  # The second is the kernel's.
    dtype: str
    fan_in: int
    gradients: bool = False

    def types(self) -> list[jax.ShapeDtypeStruct]:
        """The types of the function's arguments, and then of any cotangent."""
        types = [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes]
        return [*types, jax.eval_shape(self.function, *types)] if self.gradients else types

    def run(self, function: Callable[..., jax.Array], *arrays: jax.Array) -> list[jax.Array]:
        """The result of some form of the function, and then any gradients."""
        if not self.gradients:
            return [function(*arrays)]
        y, pullback = jax.vjp(function, *arrays[:-1])
        return [y, *pullback(arrays[-1])]


def contest_of(layer: DrawnLayer) -> Contest:
    return Contest(str(layer), layer, layer.shapes, layer.dtype, layer.fan_in, layer.gradients)


def _filter_bank(signals: jax.Array, filters: jax.Array) -> jax.Array:
    each_filter = jax.vmap(partial(jnp.convolve, mode="valid"), (None, 1), 1)
    return jax.vmap(each_filter, (1, None), 1)(signals, filters)


_LAYERS = {
    "few_positions": DrawnLayer("head", 38, (8, 8, 8), 512, 2, 3, dtype="float32"),
    "tiny_stem": DrawnLayer(
        "stem", 31, (10, 10), 2, 32, 3, bias=True, activation="silu", gradients=True
    ),
    "tiny_transposed": DrawnLayer(
        "transposed", 1, (19, 19), 128, 128, 3, 2, dtype="float32", bias=True, activation="relu"
    ),
    "own_kernels": DrawnLayer(
        "dense", 1, (64, 64), 64, 64, 3, dtype="float32", channels_first=True, bias=True,
        mapped="ensemble", members=64,
    ),
    "volume_stem": DrawnLayer("stem", 2, (64, 64, 64), 3, 16, 3, gradients=True),
    "pad_and_valid": DrawnLayer("dense", 8, (256, 256), 128, 128, 3, padding="constant"),
    "long_window": DrawnLayer(
        "dense", 4, (64000,), 64, 64, 1024, padding="VALID", dtype="float32", channels_first=True
    ),
    "tiny_channels_first": DrawnLayer(
        "dense", 7, (10, 10), 128, 64, 1, 2, channels_first=True, bias=True, activation="relu",
        gradients=True,
    ),
}  # fmt: skip
HARD_CASES: dict[int | str, Contest] = {
    "filter_bank": Contest(
        "jnp.convolve float32 x(500000, 200) w(100, 8), two vmaps, forward",
        _filter_bank, [(500_000, 200), (100, 8)], "float32", 100,
    ),
    **{name: contest_of(layer) for name, layer in _LAYERS.items()},
}  # fmt: skip
