"""A layer given by its shapes, as this library runs it and as one would write it in lax."""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._api import functions
from .._api.arguments import Sizes, per_axis
from .._api.padding import PaddingLike, parse_padding, resolve_padding
from .._api.terms import check_and_finish
from .._conv.problem import Shape, extent

PASSES = ("forward", "input gradient", "weight gradient")

Tensors = dict[str, jax.Array]
Function = Callable[[Tensors], jax.Array]


@dataclasses.dataclass(frozen=True)
class Layer:
    x: Shape
    w: Shape
    dtype: str = "bfloat16"
    layout: str = "NHWC"
    strides: Sizes = 1
    padding: PaddingLike = "SAME"
    dilation: Sizes = 1
    groups: int = 1
    transposed: bool = False
    output_padding: Sizes | None = None
    precision: str | None = None
    bias: bool = False
    residual: bool = False
    activation: str | None = None
    upsample: Sizes = 1

    def __str__(self) -> str:
        """Leaves out the fields that have their defaults."""
        changed = [
            f"{field.name}={value}"
            for field in dataclasses.fields(self)[3:]
            if (value := getattr(self, field.name)) != field.default
        ]
        return " ".join((f"{self.dtype} x{self.x} w{self.w}", *changed))

    def check(self) -> None:
        if not 1 <= self._rank <= 3 or len(self.x) != len(self.w):
            raise ValueError(
                f"x and w must both have 3, 4 or 5 axes, for a layer in 1, 2 or 3 dimensions. "
                f"Got {self.x} and {self.w}."
            )
        if self.output_padding is not None and not self.transposed:
            raise ValueError("--output-padding is for --transposed layers.")
        if self.upsample != 1 and self.transposed:
            raise ValueError("--upsample is not for --transposed layers.")
        if 0 in self._y:
            raise ValueError(f"the result would have the shape {self._y}, and so no elements.")

    def random_tensors(self) -> Tensors:
        shapes = {"x": self.x, "w": self.w, "dy": self._y}
        shapes |= {"bias": (self._y[self._channel_axis],)} if self.bias else {}
        shapes |= {"residual": self._y} if self.residual else {}
        keys = iter(jax.random.split(jax.random.key(0), len(shapes)))
        tensors = {name: jax.random.normal(next(keys), s, self.dtype) for name, s in shapes.items()}
        # Results of about 1 neither overflow nor saturate an activation.
        terms = math.prod(self.w) / self._y[self._channel_axis]
        return tensors | {"w": tensors["w"] / math.sqrt(terms)}

    def our_passes(self) -> list[Function]:
        return _passes(self._ours)

    def lax_passes(self) -> list[Function]:
        return _passes(self._in_lax)

    @property
    def _rank(self) -> int:
        return len(self.w) - 2

    @property
    def _channel_axis(self) -> int:
        return 1 if self.layout == "NCHW" else -1

    @cached_property
    def _y(self) -> Shape:
        x, w = (jax.ShapeDtypeStruct(shape, self.dtype) for shape in (self.x, self.w))
        return jax.eval_shape(self._ours, x, w).shape

    def _ours(
        self, x: jax.Array, w: jax.Array, fused: bool = False, **terms: jax.Array
    ) -> jax.Array:
        names = ["layout", "strides", "padding", "dilation", "groups", "precision"]
        names += ["output_padding" if self.transposed else "upsample"]
        names += ["activation"] if fused else []
        kind = "conv_transpose" if self.transposed else "conv"
        function = getattr(functions, f"cudnn_{kind}{self._rank}d")
        return function(x, w, **terms, **{name: getattr(self, name) for name in names})

    def _in_lax(
        self, x: jax.Array, w: jax.Array, fused: bool = False, **terms: jax.Array
    ) -> jax.Array:
        if self.transposed:
            # Where the dilation allows a large output_padding, the forward result is too long.
            def forward(y: jax.Array) -> jax.Array:
                return lax.slice(self._convolve_in_lax(y, w), (0,) * x.ndim, x.shape)

            (y,) = jax.linear_transpose(forward, jax.ShapeDtypeStruct(self._y, x.dtype))(x)
        else:
            y = self._convolve_in_lax(x, w)
        activation = self.activation if fused else None
        return check_and_finish(
            "layer", y, terms.get("bias"), terms.get("residual"), activation,
            channel_axis=self._channel_axis, operand_dtype=x.dtype,
        )  # fmt: skip

    def _convolve_in_lax(self, x: jax.Array, w: jax.Array) -> jax.Array:
        rank, first = self._rank, self.layout == "NCHW"
        strides, dilation = (per_axis("layer", "", s, rank) for s in (self.strides, self.dilation))
        for axis, factor in enumerate(per_axis("layer", "", self.upsample, rank), 1 + first):
            x = jnp.repeat(x, factor, axis)
        sizes, window = (x.shape[2:], w.shape[2:]) if first else (x.shape[1:-1], w.shape[:-2])
        extents = list(map(extent, window, dilation))
        pads = resolve_padding(parse_padding("layer", self.padding, rank), sizes, extents, strides)
        if pads.mode:
            x = jnp.moveaxis(
                pads.copy(jnp.moveaxis(x, self._channel_axis, -1)), -1, self._channel_axis
            )
        space = "DHW"[-rank:]
        data, kernel = (f"NC{space}", f"OI{space}") if first else (f"N{space}C", f"{space}IO")
        return lax.conv_general_dilated(
            x, w, strides, "VALID" if pads.mode else pads.pairs, None, dilation,
            (data, kernel, data), self.groups, precision=self.precision,
        )  # fmt: skip


def _passes(convolve: Callable[..., Any]) -> list[Function]:
    """A function for each pass, in the order of `PASSES`. The gradients are those of the
    convolution alone."""

    def forward(tensors: Tensors) -> jax.Array:
        return convolve(fused=True, **{name: t for name, t in tensors.items() if name != "dy"})

    def gradient(index: int, tensors: Tensors) -> jax.Array:
        return jax.vjp(convolve, tensors["x"], tensors["w"])[1](tensors["dy"])[index]

    return [forward, partial(gradient, 0), partial(gradient, 1)]
