"""The layers under test, and the least time that the hardware needs for them."""

import dataclasses
import fnmatch
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

WORKLOADS = Path(__file__).parents[1] / "data/workloads.json"

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer in lax's terms: x is channels-last, and w is spatial axes, input, output."""

    name: str
    family: str
    dtype: str
    x: Shape
    w: Shape
    strides: Shape
    padding: tuple[tuple[int, int], ...]
    input_dilation: Shape
    kernel_dilation: Shape
    groups: int

    @property
    def rank(self) -> int:
        return len(self.x) - 2

    @property
    def transposed(self) -> bool:
        return max(self.input_dilation) > 1

    @property
    def reach(self) -> Shape:
        """The distance from the first tap to the last, along each axis."""
        return tuple((k - 1) * d for k, d in zip(self.w, self.kernel_dilation, strict=False))

    @property
    def y(self) -> Shape:
        axes = (self.x[1:-1], self.input_dilation, self.padding, self.reach, self.strides)
        sizes = (
            ((size - 1) * spread + sum(pads) - reach) // stride + 1
            for size, spread, pads, reach, stride in zip(*axes, strict=True)
        )
        return (self.x[0], *sizes, self.w[-1])

    def apply(self, conv: Callable[..., jax.Array], x: jax.Array, w: jax.Array) -> jax.Array:
        """`conv` has the signature of `lax.conv_general_dilated`."""
        spatial = "DHW"[3 - self.rank :]
        layout = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
        geometry = (self.strides, self.padding, self.input_dilation, self.kernel_dilation)
        return conv(x, w, *geometry, layout, self.groups)

    def floor(self, terabytes_per_second: float, teraflops: float) -> float:
        """Microseconds for one pass. `teraflops` is the 16-bit rate; TF32 has half of it."""
        width = jnp.dtype(self.dtype).itemsize
        moved = width * sum(math.prod(shape) for shape in (self.x, self.w, self.y))
        positions = math.prod((self.x if self.transposed else self.y)[:-1])
        flops = 2 * positions * math.prod(self.w)
        return max(moved / terabytes_per_second, flops / (teraflops * 2 / width)) / 1e6


def load_layers(path: Path, patterns: Sequence[str]) -> list[Layer]:
    """The layers whose name or family matches a pattern, or all if there is no pattern."""

    def frozen(value: object) -> object:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    entries = json.loads(path.read_text())
    layers = [Layer(**{key: frozen(v) for key, v in entry.items()}) for entry in entries]  # type: ignore[arg-type]

    def matches(layer: Layer, pattern: str) -> bool:
        return pattern == layer.family or fnmatch.fnmatch(layer.name, pattern)

    for pattern in patterns:
        if not any(matches(layer, pattern) for layer in layers):
            raise ValueError(f"no layer or family in {path.name} matches {pattern!r}")
    return [x for x in layers if not patterns or any(matches(x, p) for p in patterns)]
