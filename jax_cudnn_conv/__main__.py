"""`python -m jax_cudnn_conv`: the versions in use, and a few real layers beside `jax.lax`."""

import argparse
import importlib.metadata
import platform
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import __version__, conv_general_dilated, options
from ._library import is_cuda, native
from ._problem import Shape
from ._xla import channels_last

_MAX_ERROR = 1e-2  # bfloat16 rounds each result by up to 4e-3.


class Layer(NamedTuple):
    name: str
    x: Shape
    w: Shape
    padding: tuple[int, int]
    stride: int = 1
    spread: int = 1
    dilation: int = 1


_LAYERS: tuple[Layer, ...] = (
    Layer("ResNet 3x3", (128, 56, 56, 64), (3, 3, 64, 64), (1, 1)),
    Layer("ResNet 3x3, stride 2", (128, 56, 56, 128), (3, 3, 128, 128), (0, 1), stride=2),
    Layer("DeepLab 3x3, dilated", (16, 65, 65, 256), (3, 3, 256, 256), (12, 12), dilation=12),
    Layer("U-Net 2x2, transposed", (16, 64, 64, 256), (2, 2, 256, 128), (1, 1), spread=2),
    Layer("3-D U-Net 3x3x3", (2, 64, 64, 64, 32), (3, 3, 3, 32, 32), (1, 1)),
)


def _convolution(function: Callable[..., jax.Array], layer: Layer) -> Callable[..., jax.Array]:
    rank = len(layer.x) - 2
    return partial(
        function,
        window_strides=(layer.stride,) * rank,
        padding=(layer.padding,) * rank,
        lhs_dilation=(layer.spread,) * rank,
        rhs_dilation=(layer.dilation,) * rank,
        dimension_numbers=channels_last(rank),
    )


def _measure(
    conv: Callable[..., jax.Array], data: list[jax.Array], calls: int
) -> tuple[Any, float]:
    """The result and both gradients, and the microseconds that they take together."""

    @jax.jit
    def passes(x: jax.Array, w: jax.Array, dy: jax.Array) -> tuple[jax.Array, ...]:
        y, pullback = jax.vjp(conv, x, w)
        return y, *pullback(dy)

    results = jax.block_until_ready(passes(*data))
    times = []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(calls):
            last = passes(*data)
        jax.block_until_ready(last)
        times.append((time.perf_counter() - start) / calls * 1e6)
    return results, float(np.median(times))


@jax.jit
def _error(ours: jax.Array, theirs: jax.Array) -> jax.Array:
    ours, theirs = ours.astype(jnp.float32), theirs.astype(jnp.float32)
    return jnp.linalg.norm(ours - theirs) / jnp.linalg.norm(theirs)


def _compare(layer: Layer, dtype: Any, calls: int) -> bool:
    ours, theirs = (
        _convolution(f, layer) for f in (conv_general_dilated, lax.conv_general_dilated)
    )
    y = jax.eval_shape(theirs, *(jax.ShapeDtypeStruct(s, dtype) for s in (layer.x, layer.w)))
    rng = np.random.default_rng(0)
    data = [
        jax.device_put(rng.standard_normal(shape, np.float32).astype(dtype))
        for shape in (layer.x, layer.w, y.shape)
    ]
    with options(fallback="error"):
        results, our_time = _measure(ours, data, calls)
    expected, their_time = _measure(theirs, data, calls)
    error = float(np.max([_error(*pair) for pair in zip(results, expected, strict=True)]))
    agrees = error < _MAX_ERROR
    print(
        f"{layer.name:24}{error:9.1e}{our_time:11.0f}{their_time:11.0f}"
        f"{their_time / our_time:9.1f}x{'' if agrees else '  WRONG'}",
        flush=True,
    )
    return agrees


def _print_versions(device: Any) -> None:
    versions = {"jax_cudnn_conv": __version__, "Python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in ("jax", "jaxlib")}
    if is_cuda(device):
        number = native().cudnn_version()
        versions["cuDNN"] = f"{number // 10000}.{number // 100 % 100}.{number % 100}"
    print(", ".join(f"{name} {version}" for name, version in versions.items()))
    print(f"Device: {device.device_kind} ({device.client.platform_version.splitlines()[-1]})")


def main() -> int:
    argparse.ArgumentParser(
        prog="python -m jax_cudnn_conv",
        description="Prints the versions in use, then checks and times a few layers beside lax.",
    ).parse_args()
    device = jax.local_devices()[0]
    _print_versions(device)
    dtype: Any
    if is_cuda(device):
        layers, dtype, calls = _LAYERS, jnp.bfloat16, 20
    else:
        print(
            f"JAX sees no NVIDIA GPU, so this runs on the {device.platform.upper()}, through lax "
            f"and at reduced size.\nExpect no speed-up. On a GPU machine, install the cuda13 extra."
        )
        small = [(1, *(size // 4 for size in layer.x[1:-1]), layer.x[-1]) for layer in _LAYERS]
        layers = tuple(layer._replace(x=x) for layer, x in zip(_LAYERS, small, strict=True))
        dtype, calls = jnp.float32, 1
    print(f"\nForward and both gradients in {jnp.dtype(dtype)}. Error is relative to lax.")
    print(f"{'layer':24}{'error':>9}{'ours, us':>11}{'lax, us':>11}{'speed-up':>10}")
    agreements = [_compare(layer, dtype, calls) for layer in layers]
    return 0 if all(agreements) else 1


if __name__ == "__main__":
    sys.exit(main())
