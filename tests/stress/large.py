"""Checks every pass, on each engine that the tuner tries, with over 2^31 elements in a tensor.

The tensors are scaled copies of a small one, so its reference serves for all of them. The float32
layer takes up to 70 GiB of GPU memory, half of it for the tuner.
"""

import argparse
import dataclasses
import math
import os
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_conv as jcc

from ..helpers.reference import Conv
from ..helpers.support import TOLERANCE, drop_in, tensors, three_passes
from .gpu import require_gpu

SAME = ((1, 1), (1, 1))
DENSE = Conv((1, 30, 52, 64), (3, 3, 64, 64), None, SAME)
DEPTHWISE = Conv(DENSE.x, (3, 3, 1, 64), None, SAME, groups=64)
# The small layer, its dtype, and whether the copies form one tall image rather than a batch.
LAYERS = {
    "dense": (DENSE, "bfloat16", False),
    "dense_tall": (DENSE, "bfloat16", True),
    "depthwise": (DEPTHWISE, "bfloat16", False),
    "depthwise_tall": (DEPTHWISE, "bfloat16", True),
    "narrow": (Conv(DENSE.x, (3, 3, 16, 64), None, SAME, groups=4), "bfloat16", False),
    "stem": (Conv((1, 60, 104, 3), (3, 3, 3, 64), (2, 2), ((0, 1), (0, 1))), "bfloat16", False),
    "float32": (Conv((1, 1500, 64), (3, 64, 48), None, ((1, 1),)), "tf32", False),
}
SLOWEST_MICROSECONDS = 5e5


@jax.jit
def _scaled(scales, small):
    return scales.reshape(-1, *[1] * (small.ndim - 1)).astype(small.dtype) * small


@jax.jit
def _error(result, scales, small):
    """The error as a share of the element's size plus the tensor's typical size."""
    result = result.reshape(len(scales), *small.shape[1:]).astype("float32")
    error = abs(_scaled(1 / scales, result) - small) / (abs(small) + jnp.sqrt(jnp.mean(small**2)))
    return jnp.max(jnp.where(jnp.isnan(error), jnp.inf, error))


def _engines(one_pass, shapes):
    """The fastest of each set of engines that differ only in their settings."""
    (entry,) = jcc.explain(one_pass, *shapes)
    if not entry.candidates:
        sys.exit("the GPU has too little free memory to tune this layer")
    best, *others = entry.candidates
    tried = [c.engine for c in others if c.microseconds < SLOWEST_MICROSECONDS][::-1]
    return {engine.split("_")[0]: engine for engine in (*tried, best.engine)}.values()


def check(name, elements):
    small, dtype, tall = LAYERS[name]
    rng = np.random.default_rng(0)
    x, w, dy = tensors(rng, small, "float32" if dtype == "tf32" else dtype)
    x[:, [0, -1]] = dy[:, [0, -1]] = 0  # So that the copies in a tall image do not interact.
    y, dx, dw = (a.astype("float32") for a in small.passes(x, w, dy))
    copies = math.ceil(elements / max(x.size, dy.size))
    # Powers of two keep the copies exact. Those past 2^31 are larger, to dominate dw.
    scales = rng.choice([-2, -1, -0.5, 0.5, 1, 2], copies).astype("float32")
    scales[copies * 4 // 5 :] *= 4
    expected = [(scales, y), (scales, dx), (np.sum(scales**2, keepdims=True), dw[None])]

    def enlarged():
        big_x, big_dy = (_scaled(scales, a) for a in (x, dy))
        if tall:
            big_x, big_dy = (a.reshape(1, -1, *a.shape[2:]) for a in (big_x, big_dy))
        return big_x, w, big_dy

    shapes = jax.eval_shape(enlarged)
    passes = three_passes(jcc.accelerate(drop_in(dataclasses.replace(small, x=shapes[0].shape))))

    def one_pass(index, *data):
        return passes(*data)[index]

    # Before the data exists, since explain and the tuner each hold a copy of the tensors.
    engines = [_engines(partial(one_pass, index), shapes) for index in range(3)]
    data = enlarged()

    def is_right(index, engine):
        with jcc.options(engine=engine, autotune=False):
            error = float(_error(jax.jit(partial(one_pass, index))(*data), *expected[index]))
        verdict = "WRONG" if error > TOLERANCE[dtype] else ""
        print(f"{name:16}{engine:64}{error:9.1e}", verdict, flush=True)
        return error <= TOLERANCE[dtype]

    return [is_right(index, engine) for index in range(3) for engine in engines[index]]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress.large", description=__doc__)
    parser.add_argument("layers", nargs="*", help=f"of {', '.join(LAYERS)} (default: all)")
    layers = parser.parse_args().layers or LAYERS
    os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.95")  # So that 80 GB are enough.
    require_gpu()
    jcc.set_options(fallback="error", cache_dir=None)
    verdicts = [verdict for name in layers for verdict in check(name, 1.25 * 2**31)]
    print(f"{sum(verdicts)} of {len(verdicts)} engines are right.")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
