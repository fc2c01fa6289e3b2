"""What the command line prints about the machine, about sample layers and about the user's own."""

import collections
import dataclasses
import importlib.metadata
import os
import platform
from collections.abc import Sequence

import jax

from .._api.explain.records import Refusal
from .._runtime.library import is_cuda, native
from .._runtime.options import Options, current_options
from .._version import __version__
from .comparison import Comparison, compare, total
from .layer import PASSES, Layer

_SAMPLES = {
    "ResNet 3x3": Layer((128, 56, 56, 64), (3, 3, 64, 64)),
    "ResNet stem 7x7": Layer((128, 224, 224, 3), (7, 7, 3, 64), strides=2, padding=3),
    "ConvNeXt depthwise 7x7": Layer((128, 56, 56, 96), (7, 7, 1, 96), groups=96),
    "U-Net transposed 2x2": Layer((16, 64, 64, 256), (2, 2, 128, 256), strides=2, transposed=True),
    "3-D U-Net 3x3x3": Layer((2, 64, 64, 64, 32), (3, 3, 3, 32, 32)),
}
_THROUGH_LAX = "so this runs through lax, and its times say nothing about a GPU"
_VARIABLES = (
    "XLA_FLAGS",
    "NVIDIA_TF32_OVERRIDE",
    "JAX_DEFAULT_MATMUL_PRECISION",
    "JAX_CUDNN_CONV_CAPABILITY",
)


def print_machine(without_gpu: str = _THROUGH_LAX) -> bool:
    """Returns whether JAX runs on an NVIDIA GPU."""
    device = jax.local_devices()[0]
    versions = {"jax_cudnn_conv": __version__, "Python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in ("jax", "jaxlib")}
    if is_cuda(device):
        number = native().cudnn_version()
        versions["cuDNN"] = f"{number // 10000}.{number // 100 % 100}.{number % 100}"
    print(", ".join(f"{name} {version}" for name, version in versions.items()))
    runtime = device.client.platform_version.splitlines()[-1]
    runtime += f", compute capability {device.compute_capability}" if is_cuda(device) else ""
    print(f"Device: {device.device_kind} ({runtime}), on {platform.system()} {platform.machine()}")
    for name in filter(os.environ.get, _VARIABLES):
        print(f"{name}={os.environ[name]}")
    if not is_cuda(device):
        print(f"JAX sees no NVIDIA GPU, {without_gpu}.\nIf there is one, install the cuda13 extra.")
    return is_cuda(device)


def _print_header(first: str) -> None:
    print(
        f"\n{first:24}{'ours, us':>11}{'lax, us':>11}{'speed-up':>10}{'difference':>12}", flush=True
    )


def _print_row(name: str, row: Comparison) -> None:
    ours, theirs = row.our_microseconds, row.lax_microseconds
    print(
        f"{name:24}{ours:11.0f}{theirs:11.0f}{theirs / ours:9.1f}x{row.difference:12.1e}"
        f"{'' if row.agrees else '  WRONG'}",
        flush=True,
    )


def _print_refusals(refusals: Sequence[Refusal]) -> None:
    """There can be dozens, which differ only in an engine's settings."""
    engines = collections.defaultdict(set)
    for refusal in refusals:
        engines[refusal.reason].add(refusal.kind or "all of cuDNN")
    for reason, names in engines.items():
        print(f"       left out {', '.join(sorted(names))}: {reason}")


def _shrunk(layer: Layer) -> Layer:
    x = (1, *(size // 4 for size in layer.x[1:-1]), layer.x[-1])
    return dataclasses.replace(layer, x=x, dtype="float32")


def sample_layers() -> int:
    on_gpu = print_machine()
    size = "in bfloat16" if on_gpu else "in float32, at reduced size"
    print(f"\nThe forward pass and both gradients together, {size}.", end="")
    _print_header("layer")
    agrees = True
    for name, layer in _SAMPLES.items():
        row = total(list(compare(layer if on_gpu else _shrunk(layer), f"{name}, ")))
        _print_row(name, row)
        agrees &= row.agrees
    print("\nTo try a layer of your own: python -m jax_cudnn_conv layer --help")
    return 0 if agrees else 1


def one_layer(layer: Layer) -> int:
    print_machine()
    print(f"Layer: {layer}")
    usual, chosen = (dataclasses.asdict(o.for_program) for o in (Options(), current_options()))
    if changed := [f"{name}={value}" for name, value in chosen.items() if value != usual[name]]:
        print("Options:", *changed)
    _print_header("pass")
    rows = []
    for name, row in zip(PASSES, compare(layer), strict=True):
        _print_row(name, row)
        rows.append(row)
    together = total(rows)
    _print_row("all three", together)
    print(
        "\nThese are wall times, so a small layer shows JAX's cost for a call. The difference is\n"
        "a share of the result's norm. The times below are the tuner's, for the engine alone."
    )
    for convolution in (c for row in rows for c in row.explanation):
        print(f"\n{convolution}")
        _print_refusals(convolution.left_out)
    return 0 if together.agrees else 1
