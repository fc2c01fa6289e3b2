"""The three passes against the reference, over geometries and dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_conv as jcc

from ..helpers.random_cases import random_case
from ..helpers.reference import Conv
from ..helpers.support import (
    assert_close,
    check_passes,
    drop_in,
    on_cpu,
    on_gpu,
    run,
    tensors,
    three_passes,
)
from ..helpers.sweeps import seeds

DTYPES = ["float16", "bfloat16", "tf32", "float32", "float64"]
CASES = {
    "plain": Conv((2, 9, 12, 16), (3, 3, 16, 32), padding=((1, 1), (1, 1))),
    "pointwise_strided": Conv((3, 10, 7, 32), (1, 1, 32, 16), strides=(2, 2)),
    "uneven_strided": Conv((2, 12, 10, 16), (3, 3, 16, 24), (2, 2), ((0, 1), (0, 1))),
    "dilated": Conv((2, 13, 11, 8), (3, 2, 8, 16), None, ((4, 4), (2, 1)), (4, 3)),
    "grouped": Conv((2, 7, 9, 24), (3, 2, 8, 12), (1, 2), ((1, 1), (0, 1)), groups=3),
    "depthwise": Conv((2, 8, 11, 16), (3, 5, 1, 32), None, ((1, 1), (2, 2)), groups=16),
    "thin": Conv((2, 15, 18, 3), (7, 5, 3, 8), (2, 2), ((3, 3), (2, 2))),
    "one_channel": Conv((1, 6, 9, 1), (2, 3, 1, 1)),
    "transposed": Conv((2, 5, 7, 16), (4, 3, 16, 8), None, ((2, 2), (1, 2)), spread=(2, 2)),
    "cropped": Conv((2, 11, 14, 8), (3, 2, 8, 8), (2, 1), ((-2, 1), (3, -4))),
    "padded_past_window": Conv((2, 4, 5, 8), (2, 3, 8, 8), (1, 2), ((5, 3), (4, 7))),
    "causal_1d": Conv((3, 37, 16), (4, 16, 8), None, ((6, 0),), (2,)),
    "transposed_1d": Conv((2, 9, 16), (16, 16, 8), None, ((11, 11),), spread=(8,)),
    "plain_3d": Conv((2, 5, 6, 7, 8), (3, 3, 3, 8, 16), None, ((1, 1),) * 3),
    "mixed_3d": Conv(
        (1, 7, 6, 9, 6), (2, 3, 1, 3, 4), (2, 1, 3), ((0, 1), (2, 0), (1, 1)), (1, 2, 1), groups=2
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_named_geometries(rng, name, dtype):
    check_passes(rng, CASES[name], dtype)


@pytest.mark.parametrize("name", CASES)
def test_the_route_through_lax(rng, name):
    data = tensors(rng, CASES[name], ["float32", "bfloat16"][len(name) % 2])
    with on_cpu():
        assert_close(jax.jit(three_passes(drop_in(CASES[name])))(*data), CASES[name].passes(*data))


@pytest.mark.parametrize("seed", seeds(100 if on_gpu() else 12, 500))
def test_random_geometries(seed):
    rng = np.random.default_rng(seed)
    check_passes(rng, random_case(rng), DTYPES[seed % len(DTYPES)])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "case",
    [
        Conv((8, 30, 44, 128), (3, 3, 128, 192), (2, 2), ((0, 1), (0, 1))),
        Conv((4, 19, 23, 256), (4, 4, 256, 64), None, ((2, 2), (2, 2)), spread=(2, 2)),
        Conv((2, 12, 17, 20, 32), (3, 3, 3, 32, 64), None, ((1, 1),) * 3),
    ],
)
def test_sizes_that_fill_tensor_core_tiles(rng, case, dtype):
    check_passes(rng, case, dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_wider_result_is_not_rounded_to_the_operands_dtype(rng, dtype):
    case = CASES["uneven_strided"]
    x, w, dy = tensors(rng, case, dtype)
    conv = drop_in(case, preferred_element_type=jnp.float32)
    results = run(three_passes(conv), x, w, dy.astype(np.float32))
    assert [r.dtype.name for r in results] == ["float32", dtype, dtype]
    assert_close(results, case.passes(x, w, dy))


@pytest.mark.parametrize(
    "case",
    [
        Conv((0, 5, 6, 4), (3, 3, 4, 8)),
        Conv((2, 5, 6, 0), (3, 3, 0, 8)),
        Conv((2, 5, 6, 4), (3, 3, 4, 0)),
        Conv((2, 2, 6, 4), (3, 3, 4, 8)),
        Conv((2, 0, 6, 4), (3, 3, 4, 8), padding=((2, 2), (0, 0))),
        Conv((2, 0, 6, 4), (3, 3, 4, 8), padding=((2, 2), (0, 0)), spread=(2, 2)),
        Conv((2, 3, 6, 4), (2, 3, 4, 8), padding=((-3, 4), (0, 0))),
        Conv((2, 3, 6, 4), (2, 3, 4, 8), padding=((5, -4), (0, 0))),
    ],
)
def test_empty_tensors_and_windows_of_only_padding(rng, case):
    check_passes(rng, case)


@pytest.mark.parametrize(
    ("dtype", "preferred"), [("int32", None), ("int8", "int32"), ("complex64", None)]
)
@pytest.mark.parametrize("spread", [(1, 1), (2, 3)])
def test_dtypes_that_cudnn_lacks(rng, dtype, preferred, spread):
    case = Conv((2, 5, 6, 4), (3, 2, 2, 6), None, ((1, 0), (2, 1)), spread=spread, groups=2)
    x, w, x_imag, w_imag = (rng.integers(-9, 9, shape) for shape in (case.x, case.w) * 2)
    expected = case.forward(x, w)
    if dtype == "complex64":
        expected = expected - case.forward(x_imag, w_imag)
        expected = expected + 1j * (case.forward(x, w_imag) + case.forward(x_imag, w))
        x, w = x + 1j * x_imag, w + 1j * w_imag
    with on_cpu():  # XLA's own GPU convolution has no integer results.
        y = drop_in(case, preferred_element_type=preferred)(x.astype(dtype), w.astype(dtype))
    assert y.dtype == (preferred or dtype)
    np.testing.assert_allclose(y, expected, atol=1e-3)


@pytest.mark.parametrize(
    "case", [Conv((3, 4), (4, 5)), Conv((2, 3, 4, 5, 6, 2), (2, 3, 1, 2, 2, 3), (1, 1, 2, 2))]
)
def test_ranks_that_cudnn_lacks(rng, case):
    rank = case.rank
    activations = (0, rank + 1, *range(1, rank + 1))
    layout = lax.ConvDimensionNumbers(activations, (rank + 1, rank, *range(rank)), activations)

    def conv(x, w):
        return jcc.conv_general_dilated(x, w, case.strides, "VALID", dimension_numbers=layout)

    data = tensors(rng, case)
    with on_cpu():
        assert_close(jax.jit(three_passes(conv))(*data), case.passes(*data))


def test_nan_reaches_exactly_the_outputs_that_read_it(rng):
    case = CASES["plain"]
    x, w, _ = tensors(rng, case)
    x[1, 4, 5, 3] = np.nan
    y = run(drop_in(case, precision="highest"), x, w)
    np.testing.assert_array_equal(np.isnan(y), np.isnan(case.forward(x, w)))
