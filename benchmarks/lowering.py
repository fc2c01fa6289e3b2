"""Times tracing and lowering for CUDA: of single layers, and of ever deeper ResNets."""

import argparse
import dataclasses
import gc
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import psutil

from jax_cudnn_conv import accelerate
from jax_cudnn_conv._cli.check.drawn_layer import draw

from .helpers import results
from .helpers.hard_cases import HARD_CASES, Contest, contest_of
from .helpers.report import print_header, print_row
from .networks.linen_models import LINEN_MODELS, ResNet50

_WAYS = ("XLA", "accelerate")
_RUNS = 3  # A busy host can double a single time.


def _milliseconds(contest: Contest) -> float:
    with jax.enable_x64(contest.dtype == "float64"):
        traced = jax.jit(partial(contest.run, accelerate(contest.function))).trace(*contest.types())
        gc.collect()  # It would otherwise fall on a layer at random.
        gc.freeze()  # So that the next one need not go over all earlier layers again.
        start = time.perf_counter()
        traced.lower(lowering_platforms=("cuda",))
        return 1e3 * (time.perf_counter() - start)


def _contests(layers: int) -> list[Contest]:
    return [*HARD_CASES.values(), *(contest_of(draw(seed)) for seed in range(layers))]


def _time_layers(layers: int) -> list[float]:
    _milliseconds(contest_of(draw(-1)))  # JAX sets itself up.
    return list(map(_milliseconds, _contests(layers)))


def _new_processes() -> ProcessPoolExecutor:
    """One for each task in turn, so that none finds anything in JAX's caches."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


def _mib() -> float:
    return psutil.Process().memory_info().rss / 2**20


def _resnet(deepened: int, way: str) -> list[float]:
    model: Any = dataclasses.replace(
        LINEN_MODELS["resnet50"], network=partial(ResNet50, deepened=deepened)
    )
    types = model.parameters(), jax.ShapeDtypeStruct(model.input_shape, model.dtype)
    before, start = _mib(), time.perf_counter()
    apply = partial(model.apply, True)
    apply = accelerate(apply) if way == "accelerate" else apply
    traced = jax.jit(jax.grad(lambda *a: apply(*a).astype("float32").var())).trace(*types)
    middle = time.perf_counter()
    _kept = traced.lower(lowering_platforms=("cuda",))
    return [middle - start, time.perf_counter() - middle, _mib() - before]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lowering", description=__doc__)
    parser.add_argument("--layers", type=int, default=200, help="how many to draw")
    parser.add_argument("--depths", type=int, nargs="*", default=[1, 3, 10], help="in ResNet-50s")
    parser.add_argument("--json", type=Path, help="also write the ResNets' figures here")
    args = parser.parse_args()

    with _new_processes() as pool:
        medians = map(
            statistics.median, zip(*pool.map(_time_layers, [args.layers] * _RUNS), strict=True)
        )
    timed = sorted(zip(medians, (contest.name for contest in _contests(args.layers)), strict=True))
    print_header("Layer", "Lowering, ms")
    print_row(f"The median of {len(timed)}", f"{statistics.median(ms for ms, _ in timed):.0f}")
    for ms, name in timed[-5:]:
        print_row(name, f"{ms:.0f}")

    print("\nA training step, XLA / accelerate:\n")
    print_header("Depth, in ResNet-50s", "Tracing, s", "Lowering, s", "Host memory, MiB")
    with _new_processes() as pool:
        for depth in args.depths:
            both = [*pool.map(partial(_resnet, depth), _WAYS)]
            print_row(str(depth), *(f"{a:.1f} / {b:.1f}" for a, b in zip(*both, strict=True)))
            if args.json:
                results.update({"name": depth} | dict(zip(_WAYS, both, strict=True)), args.json)


if __name__ == "__main__":
    main()
