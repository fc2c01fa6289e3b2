"""The arguments of `cudnn_conv*` and `cudnn_conv_transpose*`."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.nnx import Rngs

import jax_cudnn_conv as jcc
from jax_cudnn_conv import linen, nnx

from ..helpers.reference import Conv
from ..helpers.support import assert_close, check_passes, normal, run, tensors
from ..helpers.sweeps import grid

pytestmark = pytest.mark.usefixtures("exact")

CONV = {1: jcc.cudnn_conv1d, 2: jcc.cudnn_conv2d, 3: jcc.cudnn_conv3d}
TRANSPOSE = {
    1: jcc.cudnn_conv_transpose1d,
    2: jcc.cudnn_conv_transpose2d,
    3: jcc.cudnn_conv_transpose3d,
}
BY_RANK = [
    Conv((2, 11, 6), (3, 3, 4), (2,), ((2, 1),), (2,), groups=2),
    Conv((2, 9, 12, 6), (3, 2, 3, 4), (2, 3), ((1, 0), (2, 1)), (1, 2), groups=2),
    Conv((2, 5, 6, 7, 6), (3, 2, 1, 3, 4), (1, 2, 3), ((1, 0), (2, 1), (0, 0)), groups=2),
]


def arguments(case):
    names = ("strides", "padding", "dilation", "groups")
    return {name: getattr(case, name) for name in names}


def channels_first(x):
    return np.moveaxis(x, -1, 1)


def oihw(w):
    return np.moveaxis(w, (-1, -2), (0, 1))


@pytest.mark.parametrize("case", BY_RANK)
def test_every_rank(rng, case):
    check_passes(rng, case, conv=partial(CONV[case.rank], **arguments(case)))


@pytest.mark.parametrize("case", BY_RANK)
def test_channels_first(rng, case):
    x, w, residual = tensors(rng, case)
    bias = normal(rng, case.y[-1:])

    def conv(x, w, bias, residual):
        return CONV[case.rank](x, w, bias, residual=residual, layout="NCHW", **arguments(case))

    y = run(conv, channels_first(x), oihw(w), bias, channels_first(residual))
    assert_close(y, channels_first(case.forward(x, w) + bias + residual))


@grid(layout=["NHWC", "NCHW"], batch=[(), (3, 2)])
def test_any_number_of_batch_axes(rng, batch, layout):
    case = Conv((math.prod(batch), 5, 7, 4), (3, 2, 4, 6))
    x, w, _ = tensors(rng, case)
    expected = case.forward(x, w)
    if layout == "NCHW":
        x, w, expected = channels_first(x), oihw(w), channels_first(expected)
    conv = partial(jcc.cudnn_conv2d, padding="VALID", layout=layout)
    y = run(conv, x.reshape(*batch, *x.shape[1:]), w)
    assert_close(y, expected.reshape(*batch, *expected.shape[1:]))


@pytest.mark.parametrize(
    ("padding", "pairs", "mode"),
    [
        ("SAME", ((0, 1), (1, 2)), "constant"),
        ("same_lower", ((1, 0), (2, 1)), "constant"),
        ("Valid", ((0, 0), (0, 0)), "constant"),
        ("circular", ((1, 1), (1, 2)), "wrap"),
        ("REFLECT", ((1, 1), (1, 2)), "reflect"),
        (2, ((2, 2), (2, 2)), "constant"),
        ((1, np.int64(3)), ((1, 1), (3, 3)), "constant"),
        ([[0, 2], 1], ((0, 2), (1, 1)), "constant"),
        (np.array([[0, 2], [3, 1]]), ((0, 2), (3, 1)), "constant"),
    ],
)
def test_padding(rng, padding, pairs, mode):
    x, w = normal(rng, (2, 8, 11, 4)), normal(rng, (3, 2, 4, 6))
    padded = np.pad(x, ((0, 0), *pairs, (0, 0)), mode)
    expected = Conv(padded.shape, w.shape, (2, 1), dilation=(1, 3)).forward(padded, w)
    conv = partial(jcc.cudnn_conv2d, strides=(2, 1), dilation=(1, 3), padding=padding)
    assert_close(run(conv, x, w), expected)


@pytest.mark.parametrize("padding", ["CAUSAL", (6, 0), [(6, 0)]])
def test_causal_padding(rng, padding):
    case = Conv((2, 13, 4), (4, 4, 6), None, ((6, 0),), (2,))
    check_passes(rng, case, conv=partial(jcc.cudnn_conv1d, padding=padding, dilation=2))


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("relu", lambda y: np.maximum(y, 0)),
        ("relu6", lambda y: np.clip(y, 0, 6)),
        ("leaky_relu", lambda y: np.where(y > 0, y, 0.01 * y)),
        ("elu", lambda y: np.where(y > 0, y, np.expm1(y))),
        ("sigmoid", lambda y: 1 / (1 + np.exp(-y))),
        ("tanh", np.tanh),
        ("silu", lambda y: y / (1 + np.exp(-y))),
        ("gelu", lambda y: y / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))),
        ("gelu_exact", lambda y: y / 2 * (1 + np.vectorize(math.erf)(y / math.sqrt(2)))),
        (partial(jax.nn.leaky_relu, negative_slope=0.2), lambda y: np.where(y > 0, y, 0.2 * y)),
        (jnp.sin, np.sin),
    ],
)
def test_bias_residual_and_activation(rng, activation, expected):
    case = Conv((2, 6, 7, 2), (3, 2, 2, 6))
    x, w, residual = tensors(rng, case)
    bias = normal(rng, (6,))

    def conv(x, w, bias, residual):
        return jcc.cudnn_conv2d(x, w, bias, padding=0, activation=activation, residual=residual)

    assert_close(run(conv, x, w, bias, residual), expected(case.forward(x, w) + bias + residual))


def test_gradients_of_bias_and_residual(rng):
    case = Conv((2, 6, 7, 2), (3, 2, 2, 6))
    x, w, residual = tensors(rng, case)
    bias = normal(rng, (6,))

    def loss(x, w, bias, residual):
        return jcc.cudnn_conv2d(x, w, bias, padding=0, activation="relu", residual=residual).sum()

    active = (case.forward(x, w) + bias + residual > 0).astype(np.float64)
    _, dx, dw = case.passes(x, w, active)
    gradients = run(jax.grad(loss, (0, 1, 2, 3)), x, w, bias, residual)
    assert_close(gradients, (dx, dw, active.sum((0, 1, 2)), active))


@grid(layout=["NHWC", "NCHW"], case=BY_RANK)
def test_transpose_is_the_input_gradient(rng, case, layout):
    x, w, y = tensors(rng, case)
    bias = normal(rng, case.x[-1:])
    expected = case.passes(x, w, y)[1] + bias
    unused = [
        (size + sum(pads) - (window - 1) * dilation - 1) % stride
        for size, window, stride, pads, dilation in zip(
            case.x[1:], case.w, case.strides, case.padding, case.dilation, strict=False
        )
    ]
    if layout == "NCHW":
        y, w, expected = channels_first(y), oihw(w), channels_first(expected)
    conv = partial(TRANSPOSE[case.rank], output_padding=unused, layout=layout, **arguments(case))
    assert_close(run(conv, y, w, bias), expected)


@pytest.mark.parametrize(
    ("padding", "output_padding", "sizes"),
    [
        ("SAME", None, (8, 15)),
        ("SAME", (0, 1), (7, 14)),
        ("SAME_LOWER", None, (8, 15)),
        ("CIRCULAR", None, (8, 15)),
        ("REFLECT", 0, (7, 13)),
        ("VALID", None, (10, 14)),
        ("VALID", (1, 2), (11, 16)),
        (1, None, (8, 12)),
    ],
)
def test_transpose_is_the_adjoint_for_every_padding(rng, padding, output_padding, sizes):
    x, w, y = normal(rng, (2, *sizes, 3)), normal(rng, (4, 2, 3, 6)), normal(rng, (2, 4, 5, 6))
    common = {"strides": (2, 3), "padding": padding}
    _, pullback = jax.vjp(lambda x: jcc.cudnn_conv2d(x, w, **common), x)
    transpose = partial(jcc.cudnn_conv_transpose2d, output_padding=output_padding, **common)
    assert_close(run(transpose, y, w), pullback(y))


def test_transpose_takes_output_padding_up_to_the_dilation(rng):
    """PyTorch does so too, as a dilated window makes room for it."""
    case = Conv((2, 11, 3), (3, 3, 4), None, ((1, 0),), (3,))
    x, w, y = tensors(rng, case)
    conv = partial(jcc.cudnn_conv_transpose1d, padding=1, dilation=3, output_padding=1)
    assert_close(run(conv, y, w), case.passes(x, w, y)[1])


@pytest.mark.parametrize("rank", [2, 3])
def test_causal_padding_is_for_the_first_axis(rng, rank):
    padding = ((2, 0), (1, 1), (1, 1))[:rank]
    case = Conv((*(2, 5, 6, 4)[: rank + 1], 4), (3,) * rank + (4, 6), None, padding)
    check_passes(rng, case, conv=partial(getattr(jcc, f"cudnn_conv{rank}d"), padding="causal"))


@pytest.mark.parametrize(
    ("padding", "mode"), [("SAME", "constant"), ("EDGE", "edge"), (" Replicate", "edge")]
)
@pytest.mark.parametrize("factors", [(1, 1), (2, 3)])
def test_upsampling_and_then_padding(rng, factors, padding, mode):
    x, w = normal(rng, (2, 5, 4, 4)), normal(rng, (3, 3, 4, 6))
    grown = x.repeat(factors[0], 1).repeat(factors[1], 2)
    padded = np.pad(grown, ((0, 0), (1, 1), (1, 1), (0, 0)), mode)
    expected = Conv(padded.shape, w.shape).forward(padded, w)
    conv = partial(jcc.cudnn_conv2d, padding=padding, upsample=factors)
    layer = linen.Conv(6, (3, 3), padding=padding, upsample=factors, use_bias=False)
    stateful = nnx.Conv(4, 6, (3, 3), padding=padding, upsample=factors, rngs=Rngs(0))
    stateful.kernel[...] = w
    for function in (
        conv,
        lambda x, w: layer.apply({"params": {"kernel": w}}, x),
        lambda x, _: stateful(x),
    ):
        assert_close(run(function, x, w), expected)
        assert bool(jcc.explain(function, x, w)[0].taken_in) == (
            factors > (1, 1) and mode != "edge"
        )


@pytest.mark.parametrize("name", ["hard_swish", "hard_silu", "Hardswish", "hard swish"])
def test_hard_swish_by_any_of_its_names(rng, name):
    x, w = normal(rng, (2, 9, 4)), normal(rng, (3, 4, 6))
    z = Conv(x.shape, w.shape).forward(x, w)
    conv = partial(jcc.cudnn_conv1d, padding="VALID", activation=name)
    assert_close(run(conv, x, w), z * np.clip(z + 3, 0, 6) / 6)
