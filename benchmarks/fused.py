"""Times and checks a layer's forward pass with a bias, a residual and an activation."""

import argparse
import os
import statistics
import sys
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import torch
from jax import lax

import jax_cudnn_conv

from .helpers import reference
from .helpers.report import parse_layers, print_header, print_row
from .helpers.timing import gpu_time
from .helpers.workload import Layer

_LAYERS = ("resnet_3x3_56", "resnet_1x1_56", "resnet_3x3_14", "vae_3x3_256", "cifar_3x3_f32")
# The activation, and whether there is a residual.
_EPILOGUES = {
    "bias + ReLU": ("relu", False),
    "bias + SiLU": ("silu", False),
    "bias + residual + ReLU": ("relu", True),
}


def _forward(
    layer: Layer, activation: str, x: jax.Array, w: jax.Array, bias: jax.Array, *skip: jax.Array
) -> jax.Array:
    return getattr(jax.nn, activation)(
        sum(skip, layer.apply(lax.conv_general_dilated, x, w) + bias)
    )


def _measure(layer: Layer, activation: str, has_residual: bool) -> tuple[float, float, bool]:
    """Our microseconds, XLA's, and whether our result is right."""
    x, w, residual = reference.random_tensors(layer)
    w, bias = w * (w.shape[-1] / w.numel()) ** 0.5, residual.flatten()[-layer.y[-1] :].clone()
    z = reference.three_passes(layer, (x, w, residual))[0] + bias + residual * has_residual
    expected = getattr(torch.nn.functional, activation)(z)
    torch.cuda.synchronize()
    arguments = [jnp.from_dlpack(tensor) for tensor in (x, w, bias, residual)[: 3 + has_residual]]
    plain: Callable[..., jax.Array] = partial(_forward, layer, activation)
    ours, xla = (partial(jax.jit(f), *arguments) for f in (jax_cudnn_conv.accelerate(plain), plain))
    error = reference.error(torch.from_dlpack(ours()), expected)
    jax.block_until_ready(xla())
    return gpu_time(ours)[0], gpu_time(xla)[0], error <= reference.TOLERANCE[layer.dtype]


def main() -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fused", description=__doc__)
    _, layers = parse_layers(parser, _LAYERS)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU and a CUDA build of PyTorch")
    jax_cudnn_conv.set_options(fallback="error")

    print(f"{torch.cuda.get_device_name()}; us, ours / XLA\n")
    print_header("Layer", *_EPILOGUES)
    rows = []
    for layer in layers:
        rows.append([_measure(layer, *epilogue) for epilogue in _EPILOGUES.values()])
        cells = (
            f"{ours:.0f} / {xla:.0f}" + ("" if ok else " (wrong)") for ours, xla, ok in rows[-1]
        )
        print_row(layer.name, *cells)
    columns = zip(*rows, strict=True)
    means = (statistics.geometric_mean(xla / ours for ours, xla, _ in c) for c in columns)
    print_row("Speed against XLA", *(f"{mean:.2f}x" for mean in means))
    return 0 if all(ok for row in rows for *_, ok in row) else 1


if __name__ == "__main__":
    sys.exit(main())
