"""Watches host and GPU memory over many steps and many shapes. Nothing else may use the GPU."""

import argparse
import gc
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import psutil

import jax_cudnn_conv as jcc
from jax_cudnn_conv._native import hooks

from ..helpers.reference import Conv
from ..helpers.support import assert_close, drop_in, normal, tensors
from .gpu import MIB, free_bytes, require_gpu

MAX_GROWTH_MIB = 64  # In the second half, on the host and on the GPU.
THREADS, SHAPES_PER_PROGRAM, STAGES = 8, 10, 4


def memory(label):
    gc.collect()
    device = jax.devices()[0]
    stats = device.memory_stats()
    host = psutil.Process().memory_info().rss / MIB
    gpu = (stats["bytes_in_use"] - stats["pool_bytes"] - free_bytes()) / MIB
    print(f"{label:>16}{host:12.0f}{-gpu:16.0f}{hooks.counters()['plans']:8}", flush=True)
    return np.array([host, gpu])


def stays_bounded(total, unit, work):
    """Runs `work(start, stop)` in stages."""
    marks, readings = np.linspace(0, total, STAGES + 1, dtype=int).tolist(), []
    for start, stop in itertools.pairwise(marks):
        work(start, stop)
        readings.append(memory(f"{stop} {unit}"))
    return bool(np.all(readings[-1] - readings[STAGES // 2 - 1] < MAX_GROWTH_MIB))


@jax.jit
@jax.grad
def gradients(parameters, x):
    dense, depthwise, narrow, bias = parameters
    y = jcc.cudnn_conv2d(x, dense, bias, activation="silu")
    y = jcc.cudnn_conv2d(y, depthwise, bias, groups=64, activation="relu")
    return jcc.cudnn_conv2d(y, narrow, groups=4).astype("float32").var()


def nth_case(n):
    """Every hundredth is depthwise. Nearly all compile a kernel."""
    length, channels = 5 + n // 4, 40 + 8 * (n % 4)
    groups = channels if n % 100 == 0 else 1
    return Conv((1, length, channels), (3, channels // groups, channels), groups=groups)


def run_new_shapes(numbers):
    cases, rng = [nth_case(n) for n in numbers], np.random.default_rng(numbers[0])
    data = [tensors(rng, case, "float16")[:2] for case in cases]
    with jcc.options(autotune=False, fallback="error"):
        program = jax.jit(lambda data: [drop_in(c)(*d) for c, d in zip(cases, data, strict=True)])
        results = jax.device_get(program(data))
    for case, operands, result in zip(cases, data, results, strict=True):
        assert_close(result, case.forward(*operands))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress.endurance", description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--shapes", type=int, default=5_000)
    args = parser.parse_args()
    require_gpu()
    jcc.set_options(fallback="error", deterministic=True, cache_dir=None)

    rng = np.random.default_rng(0)
    shapes = ((3, 3, 64, 64), (3, 3, 1, 64), (3, 3, 16, 64), (64,), (2, 12, 12, 64))
    *parameters, x = jax.device_put([normal(rng, shape, "bfloat16") for shape in shapes])
    step = gradients.lower(parameters, x).compile()
    expected = jax.device_get(step(parameters, x))

    def take_steps(count):
        for _ in range(count):
            result = step(parameters, x)
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(result), expected)

    def run_steps(start, stop):
        list(pool.map(take_steps, [-((start - stop) // THREADS)] * THREADS))

    def run_shapes(start, stop):
        starts = range(start, stop, SHAPES_PER_PROGRAM)
        list(
            pool.map(run_new_shapes, [range(s, min(s + SHAPES_PER_PROGRAM, stop)) for s in starts])
        )
        jax.clear_caches()
        take_steps(1)  # The plans of a live executable outlast the evictions.

    print(f"{'after':>16}{'host, MiB':>12}{'GPU free, MiB':>16}{'plans':>8}")
    with ThreadPoolExecutor(THREADS) as pool:
        bounded = [
            stays_bounded(args.steps, "steps", run_steps),
            stays_bounded(args.shapes, "shapes", run_shapes),
        ]
    print("Every result was right.", "Memory is bounded." if all(bounded) else "MEMORY GROWS.")
    return 0 if all(bounded) else 1


if __name__ == "__main__":
    sys.exit(main())
