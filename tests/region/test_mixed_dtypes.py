"""16-bit operands with a result, a bias or a residual in float32."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_conv as jcc

from ..helpers.reference import Conv
from ..helpers.support import (
    assert_close,
    channels_last,
    drop_in,
    handler_calls,
    normal,
    run,
    tensors,
    three_passes,
)
from ..helpers.sweeps import grid

SAME = ((1, 1), (1, 1))
LAYERS = {
    "dense": Conv((4, 64, 72, 64), (3, 3, 64, 64), None, SAME),
    "ragged": Conv((2, 9, 11, 5), (3, 3, 5, 7), (2, 1), SAME),
    "grouped": Conv((2, 9, 11, 96), (3, 3, 48, 80), None, SAME, groups=2),
    "transposed": Conv((4, 32, 36, 64), (2, 2, 64, 64), None, SAME, None, (2, 2)),
    "depthwise": Conv((2, 9, 12, 32), (3, 3, 1, 32), None, SAME, groups=32),
    "narrow": Conv((2, 9, 12, 64), (3, 3, 16, 64), None, SAME, groups=4),
    "thin": Conv((16, 128, 128, 3), (7, 7, 3, 32), (2, 2), ((3, 3), (3, 3))),
}


def dtypes_of_calls(function, *args):
    calls = handler_calls(function, *args)
    return [dict(re.findall(r'\b(\w*dtype) = "(\w+)"', call)) for call in calls]


def assert_is_not_rounded(y, expected):
    """Tensor cores truncate their sums, but far below the last place of float16."""
    assert y.dtype == "float32"
    assert np.linalg.norm(np.float64(y) - expected) < 2e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", LAYERS)
def test_a_float32_result_comes_from_the_operands_as_they_are(rng, name):
    case, dtype = LAYERS[name], ["bfloat16", "float16"][len(name) % 2]
    layer, (x, w, _) = drop_in(case, preferred_element_type="float32"), tensors(rng, case, dtype)
    with jcc.options(fallback="error"):
        assert dtypes_of_calls(layer, x, w) == [{"dtype": dtype, "result_dtype": "float32"}]
    assert_is_not_rounded(run(layer, x, w), case.forward(x, w))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dense", "transposed", "depthwise"])
def test_each_way_to_a_float32_result_is_right(rng, name):
    case = LAYERS[name]
    x, w, residual = (*tensors(rng, case, "bfloat16")[:2], normal(rng, case.y))
    convolve = drop_in(case, preferred_element_type="float32")
    layer = jcc.accelerate(lambda x, w, residual: jax.nn.relu(convolve(x, w) + residual))
    ways = {}
    for source in ("cudnn", "auto"):  # Against some of our kernels, only a few of cuDNN's race.
        with jcc.options(engine=source):
            (entry,) = jcc.explain(layer, x, w, residual)
        assert not [refusal for refusal in entry.refusals if "wrong result" in refusal]
        ways |= {
            ("/kernel" in c.engine, c.engine.partition("+")[2]): c.engine for c in entry.candidates
        }
    assert (False, "wide") in ways
    for engine in ways.values():
        with jcc.options(engine=engine):
            y = run(layer, x, w, residual, engines=engine)
        assert_is_not_rounded(y, np.maximum(case.forward(x, w) + residual, 0))


def test_a_float32_cotangent_is_not_rounded(rng):
    case = LAYERS["narrow"]
    (x, w, _), dy = tensors(rng, case, "bfloat16"), normal(rng, case.y)
    passes = three_passes(drop_in(case, preferred_element_type="float32"))
    assert [call["dtype"] for call in dtypes_of_calls(passes, x, w, dy)] == [
        "bfloat16",
        "float32",
        "float32",
    ]
    assert_close(run(passes, x, w, dy), case.passes(x, w, dy), "bfloat16")


@pytest.mark.parametrize(("options", "dtype"), [({}, "bfloat16"), ({"engine": "cudnn"}, "float32")])
def test_a_weight_gradient_with_a_float32_result(rng, options, dtype):
    case = Conv((4, 9, 11, 24), (3, 3, 24, 40))
    x, w, dy = tensors(rng, case, "bfloat16")
    gradient = jcc.accelerate(partial(
        lax.conv_general_dilated, window_strides=(1, 1), padding="VALID",
        dimension_numbers=("CHWN", "IHWO", "HWNC"), preferred_element_type="float32",
    ))  # fmt: skip
    with jcc.options(**options):
        assert dtypes_of_calls(gradient, x, dy) == [{"dtype": dtype, "result_dtype": "float32"}]
        assert_is_not_rounded(run(gradient, x, dy), case.passes(x, w, dy)[2])


def test_without_room_for_copies_xla_makes_them(rng):
    case = LAYERS["grouped"]
    layer, (x, w, _) = (
        drop_in(case, preferred_element_type="float32"),
        tensors(rng, case, "float16"),
    )
    with jcc.options(workspace_limit=0):
        assert dtypes_of_calls(layer, x, w) == [{"dtype": "float32", "result_dtype": "float32"}]
        assert_is_not_rounded(run(layer, x, w), case.forward(x, w))


@grid(entry=["argument", "accelerate"], name=["dense", "depthwise", "narrow"])
def test_a_float32_bias_joins_a_16_bit_layer(rng, name, entry):
    """The bias nearly cancels the sums, so rounding it to 16 bits would show."""
    case = LAYERS[name]
    x, w = np.ones(case.x, jnp.bfloat16), np.full(case.w, 2, jnp.bfloat16)
    residual = normal(rng, case.y, "bfloat16")
    bias = np.float32(normal(rng, case.y[-1]) / 4 - case.forward(x, w).max())

    def ours(x, w, bias, residual):
        return jcc.cudnn_conv2d(
            x, w, bias, groups=case.groups, residual=residual, activation="relu"
        )

    def plain(x, w, bias, residual):
        y = lax.conv_general_dilated(x, w, (1, 1), SAME, None, None, channels_last(2), case.groups)
        return jax.nn.relu(y + bias[None, None, None] + residual).astype(x.dtype)

    layer, data = ours if entry == "argument" else jcc.accelerate(plain), (x, w, bias, residual)
    assert dtypes_of_calls(layer, *data) == [{"dtype": "bfloat16", "result_dtype": "bfloat16"}]
    assert "channel float32" in handler_calls(layer, *data)[0]
    assert_close(run(layer, *data), np.maximum(case.forward(x, w) + bias + residual, 0))

    def pullback(dy, *data):
        return jax.vjp(layer, *data)[1](dy)

    dy = normal(rng, case.y, "bfloat16")
    assert {call["dtype"] for call in dtypes_of_calls(pullback, dy, *data)} == {"bfloat16"}
    dz = np.float64(dy) * (case.forward(x, w) + bias + residual > 0)
    gradients = run(pullback, dy, *data)
    assert [g.dtype for g in gradients] == [a.dtype for a in data]
    assert_close(gradients, (*case.passes(x, w, dz)[1:], dz.sum((0, 1, 2)), dz), "bfloat16")


def test_xla_applies_an_epilogue_that_stays_float32(rng):
    case = LAYERS["narrow"]
    (x, w, _), bias = tensors(rng, case, "bfloat16"), normal(rng, (1, 1, 1, 64))
    layer = jcc.accelerate(lambda x, w, bias: jax.nn.relu(drop_in(case)(x, w) + bias))
    assert dtypes_of_calls(layer, x, w, bias) == [{"dtype": "bfloat16", "result_dtype": "bfloat16"}]
    assert not jcc.explain(layer, x, w, bias)[0].epilogue
    y = run(layer, x, w, bias)
    assert y.dtype == "float32"
    assert_close(y, np.maximum(case.forward(x, w) + bias, 0), "bfloat16")


def test_a_slope_is_not_taken_from_a_result_that_was_cast_back():
    """In bfloat16 this sigmoid is 1, from which its slope would be 0."""
    x, w = np.zeros((1, 4, 8), jnp.bfloat16), np.zeros((1, 8, 8), jnp.bfloat16)

    def loss(bias):
        return jcc.cudnn_conv1d(x, w, bias, activation="sigmoid").astype("float32").sum()

    gradient = run(jax.grad(loss), np.full(8, 7, "float32"))
    np.testing.assert_allclose(gradient, 4 * np.exp(-7) / (1 + np.exp(-7)) ** 2, rtol=1e-2)


def test_a_float32_bias_is_transposed_in_float32():
    """bfloat16 cannot hold the sum of these 257 ones."""
    w, x = np.ones((1, 8, 8), jnp.bfloat16), jax.ShapeDtypeStruct((1, 257, 8), jnp.bfloat16)
    transposed = jax.linear_transpose(
        lambda x, bias: jcc.cudnn_conv1d(x, w, bias), x, np.zeros(8, "float32")
    )
    dx, dbias = run(transposed, np.ones(x.shape, x.dtype))
    assert (dx.dtype, dbias.dtype) == (x.dtype, "float32")
    np.testing.assert_array_equal(dbias, 257)
