"""Times and checks a 3x3 layer under `vmap`: an ensemble, and per-example weight gradients."""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import lax

import jax_cudnn_conv

from .helpers import reference
from .helpers.report import print_header, print_row
from .helpers.timing import gpu_time
from .helpers.wall_time import wall_time
from .helpers.workload import Layer

_FUNCTIONS = {"ours": jax_cudnn_conv.conv_general_dilated, "XLA": lax.conv_general_dilated}


class Case(NamedTuple):
    members: int
    batch: int
    shares_kernel: bool
    results: tuple[int, ...]  # Of y, dx and dw.


_CASES = {
    "ensemble_forward": Case(16, 64, False, (0,)),
    "ensemble_gradients": Case(16, 64, False, (1, 2)),
    "per_example_gradients": Case(256, 1, True, (2,)),
}


def _measure(case: Case, function: Callable[..., jax.Array]) -> tuple[float, float, float]:
    """GPU time, wall time and error."""
    x_shape, ones = (case.batch, 32, 32, 64), (1, 1)
    layer = Layer("", "", "bfloat16", x_shape, (3, 3, 64, 64), ones, (ones, ones), ones, ones, 1)
    x, w, dy = reference.random_tensors(layer, case.members)

    def member(x: jax.Array, w: jax.Array, dy: jax.Array) -> list[jax.Array]:
        y, pullback = jax.vjp(partial(layer.apply, function), x, w)
        everything = (y, *pullback(dy))
        return [everything[index] for index in case.results]

    mapped = jax.jit(jax.vmap(member, (0, None if case.shares_kernel else 0, 0)))
    torch.cuda.synchronize()
    call = partial(mapped, *map(jnp.from_dlpack, (x, w[0] if case.shares_kernel else w, dy)))
    results = [torch.from_dlpack(result) for result in call()]
    errors = []
    for i in sorted({*range(0, case.members, case.members // 16), case.members - 1}):
        expected = reference.three_passes(layer, (x[i], w[0 if case.shares_kernel else i], dy[i]))
        pairs = zip(results, case.results, strict=True)
        errors += [reference.error(result[i], expected[index]) for result, index in pairs]
    wall = wall_time(call, calls=20)
    return gpu_time(call)[0], wall, max(errors)


def main() -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mapped", description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=_FUNCTIONS, default=list(_FUNCTIONS))
    contenders = parser.parse_args().contenders
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU and a CUDA build of PyTorch")
    jax_cudnn_conv.set_options(fallback="error")

    print(f"{torch.cuda.get_device_name()}; us of GPU time / of wall time\n")
    print_header("Case", *contenders)
    right = True
    for name, case in _CASES.items():
        cells = []
        for contender in contenders:
            busy, wall, error = _measure(case, _FUNCTIONS[contender])
            wrong = error > reference.TOLERANCE["bfloat16"]
            cells.append(f"{busy:.0f} / {wall:.0f}" + (f" (error {error:.1e})" if wrong else ""))
            right &= not (wrong and contender == "ours")
        print_row(name, *cells)
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
