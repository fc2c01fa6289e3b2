"""What holds for the depthwise and the narrow kernels, on the GPU."""

import os
import subprocess
import warnings

import jax
import numpy as np
import pytest

import jax_cudnn_conv as jcc

from ..helpers.processes import in_a_new_process
from ..helpers.reference import Conv
from ..helpers.support import (
    assert_close,
    check_passes,
    drop_in,
    run,
    tensors,
    three_passes,
)
from .test_depthwise import CASE as DEPTHWISE

pytestmark = pytest.mark.gpu

NARROW = Conv((9, 19, 26, 64), (3, 3, 16, 64), None, ((1, 1), (1, 1)), groups=4)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (DEPTHWISE, {"engine": "cudnn"}),
        (DEPTHWISE, {"workspace_limit": 0}),
        (NARROW, {"engine": "cudnn"}),
    ],
)
def test_cudnn_alone(rng, case, options):
    with jcc.options(**options):
        check_passes(rng, case, "float16", engines="/eng")


@pytest.mark.usefixtures("forced")
def test_float64_has_no_kernel():
    x, w = np.ones((4, 50, 16)), np.ones((9, 8, 16))
    with jax.enable_x64(True), pytest.raises(Exception, match="our kernels run depthwise layers"):
        jcc.cudnn_conv1d(x, w, groups=2).block_until_ready()


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(
    ("case", "dtype"),
    [(Conv((16, 40, 56, 32), (3, 3, 1, 32), groups=32), "float32"), (NARROW, "float16")],
)
def test_the_weight_gradient_is_reproducible(rng, case, dtype):
    data = jax.device_put(tensors(rng, case, dtype))
    gradient = jax.jit(lambda *data: three_passes(drop_in(case))(*data)[2])
    assert len({np.asarray(gradient(*data)).tobytes() for _ in range(20)}) == 1


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(
    ("case", "dtype", "in_x", "in_dy"),
    [
        (
            Conv((2, 300, 8), (67, 1, 8), (2,), ((5, 9),), groups=8),
            "float32",
            (1, 150, 3),
            (0, 60, 5),
        ),
        (NARROW, "float16", (1, 18, 25, 3), (8, 0, 5, 40)),
    ],
)
def test_nan_reaches_exactly_the_outputs_that_read_it(rng, case, dtype, in_x, in_dy):
    x, w, dy = tensors(rng, case, dtype)
    x[in_x] = dy[in_dy] = np.nan
    results = run(lambda *data: three_passes(drop_in(case))(*data)[:2], x, w, dy)
    for result, reference in zip(results, case.passes(x, w, dy), strict=False):
        np.testing.assert_array_equal(np.isnan(result), np.isnan(reference))


def check_that_xla_runs():
    data = tensors(np.random.default_rng(0), DEPTHWISE, "float16")
    passes = three_passes(drop_in(DEPTHWISE))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(jax.jit(passes)(*data), DEPTHWISE.passes(*data))
        routes = [entry.route for entry in jcc.explain(passes, *data)]
    return routes, [str(w.message) for w in caught if "NVRTC" in str(w.message)]


def test_when_nvrtc_is_broken_xla_runs_after_a_warning(tmp_path):
    """An empty library of that name, loaded first, stands in for an NVRTC that is broken."""
    broken = tmp_path / "libnvrtc.so.13"
    flags = ["-shared", "-Wl,-soname,libnvrtc.so.13", "-xc++", os.devnull]
    subprocess.check_call([os.environ.get("CXX", "c++"), *flags, "-o", broken])
    routes, (warning,) = in_a_new_process(check_that_xla_runs, LD_PRELOAD=broken).result
    assert routes == ["xla"] * 3
    assert "has no nvrtcCompileProgram" in warning
