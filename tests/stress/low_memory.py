"""Tunes with the GPU's memory nearly full, then runs out of it. Nothing else may use the GPU."""

import os
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_conv as jcc

from ..helpers.processes import in_a_new_process
from ..helpers.reference import Conv
from ..helpers.support import assert_close, drop_in, tensors
from .gpu import MIB, occupy_all_but, require_gpu

SAME = ((1, 1), (1, 1))
EXAMPLES = 4096  # Of 128 KiB each.
LAYERS = [
    Conv((1, 32, 32, 64), (3, 3, 64, 64), None, SAME),
    Conv((1, 32, 32, 64), (3, 3, 1, 64), None, SAME, groups=64),
]


def run_when_full():
    require_gpu()
    jcc.set_options(fallback="error")
    rng = np.random.default_rng(0)
    example = tensors(rng, LAYERS[0], "float16")[0]
    x = jnp.broadcast_to(example, (EXAMPLES, *example.shape[1:])).block_until_ready()
    # That leaves room for a result, but not for the tuner's copies of both tensors.
    stats = jax.devices()[0].memory_stats()
    room = stats["bytes_limit"] - stats["bytes_in_use"] - x.nbytes - 256 * MIB
    ballast = jnp.zeros((room // MIB, MIB), "uint8").block_until_ready()
    occupy_all_but(1024 * MIB)

    def check(case):
        w = tensors(rng, case, "float16")[1]
        assert_close(jax.jit(lambda x: drop_in(case)(x, w)[-1:])(x), case.forward(example, w))

    for case in LAYERS:
        check(case)
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        jax.jit(jcc.cudnn_conv2d)(x, np.ones((1, 1, 64, 256), "float16")).block_until_ready()
    check(LAYERS[0])
    ballast.delete()
    return jax.devices()[0].device_kind


def main():
    with tempfile.TemporaryDirectory() as cache:
        outcome = in_a_new_process(
            run_when_full, JAX_CUDNN_CONV_CACHE_DIR=cache, XLA_PYTHON_CLIENT_PREALLOCATE="true"
        )
        assert not os.listdir(cache), "an untimed choice was stored"
    (warning,) = outcome.warnings
    assert "too little free GPU memory" in warning
    print(outcome.result, warning, sep="\n")
    print("Every result was right, and the process went on after it had run out of memory.")


if __name__ == "__main__":
    main()
