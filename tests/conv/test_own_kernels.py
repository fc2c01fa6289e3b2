"""What holds for the depthwise and the narrow kernels, on the GPU."""

import os
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_conv as jcc

from ..fusion.test_fusion import expected, operands, ours
from ..helpers.processes import in_a_new_process
from ..helpers.reference import Conv
from ..helpers.support import (
    ACTIVATIONS,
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
def test_other_layers_refuse_the_kernels():
    x, w = jnp.ones((64, 512, 128)), jnp.ones((9, 64, 128))
    with pytest.raises(Exception, match="our kernels run depthwise layers"):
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


def check_that_cudnn_runs():
    for dtype in ("float16", "float32"):
        check_passes(np.random.default_rng(0), DEPTHWISE, dtype, engines="/eng")
    for i, activation in enumerate(ACTIVATIONS.values()):
        dtype = ("bfloat16", "float32", "float16")[i % 3]
        data = operands(np.random.default_rng(i), DEPTHWISE, dtype)[
            : 4 if dtype == "float32" else 3
        ]
        with jax.default_matmul_precision("highest"):
            y = run(ours(DEPTHWISE, activation), *data, engines="/eng")
        assert_close(y, expected(DEPTHWISE, activation, *data))


def check_that_cudnn_runs_a_fold():
    case = Conv((8, 224, 224, 3), (3, 3, 3, 16), None, ((1, 1), (1, 1)))
    for dtype in ("float16", "bfloat16"):
        check_passes(np.random.default_rng(0), case, dtype, engines="/eng")


def test_when_nvrtc_fails_cudnn_runs_after_a_warning(tmp_path):
    """An empty library of that name, loaded first, stands in for an NVRTC that is broken."""
    broken = tmp_path / "libnvrtc.so.13"
    flags = ["-shared", "-Wl,-soname,libnvrtc.so.13", "-xc++", os.devnull]
    subprocess.check_call([os.environ.get("CXX", "c++"), *flags, "-o", broken])
    (warning,) = in_a_new_process(check_that_cudnn_runs, LD_PRELOAD=broken).warnings
    assert "cannot build our" in warning
    assert "has no nvrtcCompileProgram" in warning
    _, warning = in_a_new_process(check_that_cudnn_runs_a_fold, LD_PRELOAD=broken).warnings
    assert "rounds its float32 sums to 16 bits" in warning
