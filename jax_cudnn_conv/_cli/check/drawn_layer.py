"""Layers as people write them in plain JAX, each drawn from a seed."""

import dataclasses
import math
import random
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Shape = tuple[int, ...]

KINDS = ("dense", "stem", "head", "grouped", "depthwise", "transposed")
_WIDTHS = (8, 16, 20, 24, 32, 32, 48, 50, 64, 64, 96, 128, 128, 192, 256, 256, 320, 384, 512, 768)
_WINDOWS = {1: (1, 3, 3, 4, 5, 7, 9, 15, 31), 2: (1, 3, 3, 3, 3, 5, 7), 3: (1, 3, 3, 3, 5)}
_LONG_WINDOWS = {1: (63, 100, 128, 251, 512, 1024, 2048), 2: (9, 11, 15, 31), 3: (7, 9)}
_TINY_ELEMENTS = 1 << 17
_LONGEST_SIDE = {1: 32768, 2: 512, 3: 96}


@dataclasses.dataclass(frozen=True)
class DrawnLayer:
    kind: str
    batch: int
    sizes: Shape
    inputs: int
    outputs: int
    window: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    padding: str = "SAME"  # Or "VALID", "causal", or a mode of `jnp.pad`.
    dtype: str = "bfloat16"
    precision: str | None = None
    channels_first: bool = False
    bias: bool = False
    activation: str | None = None
    mapped: str | None = None  # By `vmap`: the "examples", or the members of an "ensemble".
    members: int = 1
    gradients: bool = False

    @property
    def shapes(self) -> list[Shape]:
        """The shapes of x, w and any bias."""
        window, inputs = (self.window,) * len(self.sizes), self.inputs // self.groups
        x, w = (self.batch, *self.sizes, self.inputs), (*window, inputs, self.outputs)
        if self.channels_first:
            x, w = (self.batch, self.inputs, *self.sizes), (self.outputs, inputs, *window)
        leading = (self.members,) if self.mapped == "ensemble" else ()
        return [(*leading, *shape) for shape in (x, w, (self.outputs,))[: 2 + self.bias]]

    @property
    def fan_in(self) -> int:
        return self.window ** len(self.sizes) * self.inputs // self.groups

    def __call__(self, x: jax.Array, *parameters: jax.Array) -> jax.Array:
        if self.mapped == "examples":
            return jax.vmap(lambda example: self._layer(example[None], *parameters)[0])(x)
        return (jax.vmap(self._layer) if self.mapped else self._layer)(x, *parameters)

    def before_activation(self, *operands: jax.Array) -> jax.Array:
        return dataclasses.replace(self, activation=None)(*operands)

    def _layer(self, x: jax.Array, w: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        rank, reach = len(self.sizes), (self.window - 1) * self.dilation
        space = "DHW"[3 - rank :]
        data, kernel = (
            (f"NC{space}", f"OI{space}") if self.channels_first else (f"N{space}C", f"{space}IO")
        )
        padding: Any = [(reach, 0)] * rank if self.padding == "causal" else self.padding
        if self.padding in ("constant", "reflect", "wrap"):
            edges = [(reach // 2, reach - reach // 2) if a in space else (0, 0) for a in data]
            x, padding = jnp.pad(x, edges, self.padding), "VALID"
        convolve: Any = partial(lax.conv_general_dilated, feature_group_count=self.groups)
        y = (lax.conv_transpose if self.kind == "transposed" else convolve)(
            x, w, (self.stride,) * rank, padding, rhs_dilation=(self.dilation,) * rank,
            dimension_numbers=(data, kernel, data), precision=self.precision,
        )  # fmt: skip
        if bias is not None:
            y += bias.reshape([-1 if axis == "C" else 1 for axis in data])
        return getattr(jax.nn, self.activation)(y) if self.activation else y

    def __str__(self) -> str:
        x, w, *_ = self.shapes
        fields = ("stride", "dilation", "groups")
        steps = [f"{name} {getattr(self, name)}" for name in fields if getattr(self, name) > 1]
        words = [
            f"{self.kind} {self.dtype} x{x} w{w}", *steps, self.padding, self.precision,
            self.channels_first and "channels first", self.bias and "bias", self.activation,
            self.mapped and f"vmap of {self.mapped}", "all passes" if self.gradients else "forward",
        ]  # fmt: skip
        return ", ".join(word for word in words if word)


def _form(rng: random.Random, kind: str, rank: int, is_long: bool) -> dict[str, Any]:
    """The channels and the window."""
    inputs, window, groups = rng.choice(_WIDTHS), rng.choice(_WINDOWS[rank]), 1
    outputs = rng.choice([n for n in _WIDTHS if inputs / 4 <= n <= inputs * 4] + [inputs] * 8)
    stride, dilation = rng.choices([(1, 1), (2, 1), (1, 2), (1, 4)], (14, 4, 1, 1))[0]
    padding = rng.choices(
        ["SAME", "VALID", "constant", "reflect", "wrap", "causal"],
        (12, 3, 2, 1, 1, 5 * (rank == 1)),
    )[0]
    if kind == "stem":
        inputs, outputs = rng.choice((1, 1, 2, 3, 3, 3, 4, 6)), rng.choice(_WIDTHS[:13])
        patch = rng.choice((2, 4, 8, 16)[: 5 - rank // 3 * 3])
        window, stride = rng.choice([(3, 1), (3, 1), (3, 2), (5, 1), (7, 2), (patch, patch)])
        dilation = 1
    elif kind == "head":
        outputs, stride = rng.choice((1, 1, 2, 3, 3, 4, 10, 21)), 1
    elif kind == "grouped":
        groups = rng.choice((2, 4, 8, 16, 32))
        width = rng.choice([n for n in (4, 8, 16, 24, 32, 64, 128) if n * groups <= 1024])
        inputs, outputs = groups * width, groups * width * rng.choice((1, 1, 1, 2))
    elif kind == "depthwise":
        groups, outputs, window = inputs, inputs * rng.choice((1,) * 7 + (2,)), max(window, 3)
    elif kind == "transposed":
        long_ones = [(8, 4), (16, 8)] if rank == 1 else []
        window, stride = rng.choice([(2, 2), (3, 2), (4, 2), *long_ones])
        outputs = rng.choice((outputs, outputs, inputs // 2, inputs // 2, 3))
        dilation, padding = 1, rng.choice(("SAME", "SAME", "VALID"))
    if is_long:
        window = rng.choice(_LONG_WINDOWS[rank])
    return {
        "inputs": inputs, "outputs": outputs, "window": window, "stride": stride,
        "dilation": dilation if window > 1 else 1, "groups": groups, "padding": padding,
    }  # fmt: skip


def _is_affordable(layer: DrawnLayer, most_elements: int, most_flops: float) -> bool:
    x, w, *_ = map(math.prod, layer.shapes)
    growth = layer.stride ** len(layer.sizes)
    read = x // layer.inputs / (1 if layer.kind == "transposed" else growth)
    y = read * layer.outputs * (growth if layer.kind == "transposed" else 1)
    flops = 2 * read * layer.fan_in * layer.outputs
    return max(x, y, 4 * w) <= most_elements and flops <= most_flops


def draw(seed: int, most_elements: int = 1 << 26, most_flops: float = 1e11) -> DrawnLayer:
    """The kinds are equally likely. The batch and the sides are uniform in their logarithms. About
    one layer in ten has a long window, and another is tiny and channels-first."""
    rng = random.Random(seed)

    def between(least: int, most: int) -> int:
        count = least * (most / least) ** rng.random()
        return max(2 ** round(math.log2(count)) if rng.random() < 0.5 else round(count), least)

    kind, rank = rng.choice(KINDS), rng.choices((1, 2, 3), (5, 11, 4))[0]
    dtype = rng.choices(("bfloat16", "float32", "float16", "float64"), (42, 42, 13, 3))[0]
    mapped = rng.choices((None, "examples", "ensemble"), (15, 3, 2))[0]
    usage: dict[str, Any] = {
        "dtype": dtype,
        "precision": "highest" if dtype == "float32" and rng.random() < 0.15 else None,
        "channels_first": rng.random() < (0.8 if mapped == "examples" else 0.25),
        "bias": rng.random() < 0.7,
        "activation": rng.choice((None, None, "relu", "relu", "silu", "gelu", "leaky_relu")),
        "mapped": mapped,
        "gradients": rng.random() < 0.6,
    }
    oddity = rng.choices((None, "long", "tiny"), (8, 1, 1))[0]
    if oddity == "tiny":
        usage["channels_first"], most_elements = True, min(most_elements, _TINY_ELEMENTS)
    while True:
        form = _form(rng, kind, rank, oddity == "long")
        least = max((form["window"] - 1) * form["dilation"] + 1, 16 if rank == 1 else 4)
        layer = DrawnLayer(
            kind, between(1, 256), (between(least, _LONGEST_SIDE[rank]),) * rank,
            members=between(2, 16) if mapped == "ensemble" else 1, **form, **usage,
        )  # fmt: skip
        if _is_affordable(layer, most_elements, most_flops):
            return layer
