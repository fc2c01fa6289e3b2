"""Our kernels for groups of 16 or 32 channels, on the GPU."""

import os

import jax
import numpy as np
import pytest

import jax_cudnn_conv as jcc

from .reference import Conv
from .support import (
    assert_close,
    check_passes,
    drop_in,
    random_narrow_case,
    run,
    tensors,
    three_passes,
)

pytestmark = pytest.mark.gpu

CASE = Conv((9, 19, 26, 64), (3, 3, 16, 64), None, ((1, 1), (1, 1)), groups=4)


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize("seed", range(int(os.environ.get("NARROW_CASES", "12"))))
def test_random_geometries(seed):
    rng = np.random.default_rng(2000 + seed)
    case = random_narrow_case(rng)
    data = tensors(rng, case, ["bfloat16", "float16"][seed % 2])
    # A strided input gradient is left to cuDNN.
    covered = slice(None, None, 1 if max(case.strides) == 1 else 2)
    results = run(lambda *d: three_passes(drop_in(case))(*d)[covered], *data, engines="narrow")
    assert_close(results, case.passes(*data)[covered])


def test_cudnn_alone(rng):
    with jcc.options(engine="cudnn"):
        check_passes(rng, CASE, "float16", engines="/eng")


@pytest.mark.usefixtures("forced")
def test_the_weight_gradient_is_reproducible(rng):
    data = jax.device_put(tensors(rng, CASE, "float16"))
    gradient = jax.jit(lambda *data: three_passes(drop_in(CASE))(*data)[2])
    assert len({np.asarray(gradient(*data)).tobytes() for _ in range(20)}) == 1


@pytest.mark.usefixtures("forced")
def test_nan_reaches_exactly_the_outputs_that_read_it(rng):
    x, w, dy = tensors(rng, CASE, "float16")
    x[1, 18, 25, 3] = dy[8, 0, 5, 40] = np.nan
    results = run(lambda *data: three_passes(drop_in(CASE))(*data)[:2], x, w, dy)
    for result, expected in zip(results, CASE.passes(x, w, dy), strict=False):
        np.testing.assert_array_equal(np.isnan(result), np.isnan(expected))
