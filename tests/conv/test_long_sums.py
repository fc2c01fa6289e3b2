"""A weight gradient is rounded once, and stays precise however many positions it sums."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv._conv.rewrites import parts
from jax_cudnn_conv._native import hooks
from jax_cudnn_conv._passes import raising

from ..helpers.drawn_rewrites import problem_of
from ..helpers.handler_model import attributes_of, compute, stored_shape
from ..helpers.random_cases import random_case
from ..helpers.reference import Conv
from ..helpers.support import (
    as_on_cuda,
    assert_close,
    drop_in,
    lower_for_cuda,
    normal,
    passes_in,
    run,
    tensors,
    three_passes,
)
from ..helpers.sweeps import grid, seeds

SAME = ((1, 1), (1, 1))
CUDNN = {"engine": "cudnn"}


def weight_gradient(case, **kwargs):
    conv = drop_in(case, **kwargs)
    return lambda x, dy: three_passes(conv)(x, jnp.zeros(case.w, x.dtype), dy)[2]


def call_of(case, dtype, **kwargs):
    """The attributes that concern a sum."""
    shapes = (jax.ShapeDtypeStruct(shape, dtype) for shape in (case.x, case.y))
    text = lower_for_cuda(weight_gradient(case, **kwargs), *shapes)
    found = dict(re.findall(r'\b(dtype|result_dtype|members) = "?(\w+)', text))
    return found["dtype"], found["result_dtype"], int(found["members"])


THIN = {
    "bfloat16": (Conv((8, 224, 224, 3), (3, 3, 3, 16), None, SAME), 0.3),
    "float16": (Conv((8, 256, 256, 4), (3, 3, 4, 4), None, SAME), 2),
}


@grid(options=[{}, {"engine": "cudnn"}, {"workspace_limit": 8 << 20}], dtype=THIN)
def test_terms_that_cancel_between_columns_are_rounded_once(rng, dtype, options):
    """The cotangent alternates in sign, so the sum over every other column is huge."""
    case, mean = THIN[dtype]
    x = (1 + normal(rng, case.x) / 2).astype(jnp.dtype(dtype))
    signs = np.resize([1, -1], case.y[2])[:, None]
    dy = ((mean + normal(rng, case.y)) * signs).astype(x.dtype)
    with jcc.options(**options):
        assert call_of(case, dtype) == (dtype, dtype, 1)
        dw = np.float64(run(weight_gradient(case), x, dy))
    expected = case.passes(x, np.zeros(case.w), dy)[2]
    assert np.linalg.norm(dw - expected) < 4e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("seed", seeds(6, 32))
def test_parts_add_up_to_the_whole(force, monkeypatch, seed):
    rng, members = np.random.default_rng([seed, 24]), 1 + seed % 2
    while True:
        case = random_case(rng)
        case = dataclasses.replace(case, x=(int(rng.choice([1, 2, 6, 23])), *case.x[1:]))
        problem = problem_of(case, np.dtype("float32"))
        can_stack = members == 1 or case.w[-2] % 4 == 0 == case.w[-1] // case.groups % 4
        is_long = not problem.is_empty and math.prod(problem.shape("y")[:-1]) > 40
        if can_stack and is_long:
            break
    force(lambda rewrite: seed % 4 > 1, seed, stack=True)
    monkeypatch.setattr(parts, "longest_sum", lambda p, _: -(-math.prod(p.shape("y")[:-1]) // 5))
    monkeypatch.setattr(raising, "TENSOR_CORE_TERMS", 0)
    each = [tensors(rng, case) for _ in range(members)]
    x, _, dy = map(np.stack, zip(*each, strict=True))
    gradient = jax.vmap(weight_gradient(case, precision="highest"))
    with jcc.options(engine="cudnn"):
        assert_close(run(gradient, x, dy), np.stack([case.passes(*data)[2] for data in each]))
        counts = re.findall(r"members = (\d+)", lower_for_cuda(gradient, x, dy))
    assert sum(map(int, counts)) > members


@pytest.mark.parametrize("seed", seeds(6, 100))
def test_a_layer_with_a_stride_and_a_spread_has_a_weight_gradient_for_each_phase(monkeypatch, seed):
    monkeypatch.setattr(raising, "TENSOR_CORE_TERMS", 0)
    rng = np.random.default_rng([seed, 25])
    case = random_case(rng)
    while min(max(case.strides), max(case.spread)) == 1 or not all(case.y):
        case = random_case(rng)
    x, _, dy = data = tensors(rng, case)
    gradient = weight_gradient(case, precision="highest")
    assert {str(node.params["fused"].call.pass_) for node, _ in passes_in(gradient, x, dy)} <= {
        "wgrad"
    }
    with as_on_cuda():
        assert_close(jax.jit(gradient)(x, dy), case.passes(*data)[2])


def test_a_long_sum_with_a_stride_and_a_spread_is_cut():
    case = Conv((8192, 1536, 1024), (3, 1024, 1024), (3,), ((1, 1),), spread=(2,))
    with jcc.options(engine="cudnn"):
        assert call_of(case, "float32")[2] == 8


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(9, 11, 1), (3, 5, 3), (1, 1, 5)])
def test_parts_of_any_number_of_channels(monkeypatch, rng, inputs, outputs, groups):
    monkeypatch.setattr(parts, "longest_sum", lambda *_: 100)
    case = Conv(
        (3, 9, 11, inputs * groups), (3, 3, inputs, outputs * groups), None, SAME, groups=groups
    )
    x, _, dy = data = tensors(rng, case)
    with jcc.options(engine="cudnn"):
        assert call_of(case, "float32")[2] == 3
        assert_close(run(weight_gradient(case, precision="highest"), x, dy), case.passes(*data)[2])


def test_parts_that_overflow_16_bits_and_then_cancel(monkeypatch):
    monkeypatch.setattr(parts, "longest_sum", lambda *_: 512)
    case = Conv((3, 512, 8), (1, 8, 8))
    x = np.full(case.x, 16, "float16")
    dy = np.broadcast_to(np.float16([16, -16, 1])[:, None, None], case.y)
    with jcc.options(engine="cudnn", rewrites=False):
        assert call_of(case, "float16") == ("float32", "float32", 3)
        assert_close(run(weight_gradient(case), x, dy), np.full(case.w, 512 * 16.0))


@pytest.mark.parametrize(
    ("batch", "length", "channels", "dtype", "options", "expected"),
    [
        (4096, 1024, 64, "float32", CUDNN, ("float32", 1)),
        (8192, 1024, 64, "float32", CUDNN, ("float32", 2)),
        (8192, 1024, 64, "float32", {}, ("float32", 1)),  # The thin kernel keeps its sums short.
        (512, 1024, 1024, "float32", CUDNN, ("float32", 1)),
        (4096, 1024, 1024, "float32", CUDNN, ("float32", 8)),
        (4096, 1280, 1024, "float32", CUDNN, ("float32", 16)),
        (4099, 1024, 1024, "float32", CUDNN, ("float32", 10)),  # A prime, so the parts are copies.
        (1, 1 << 21, 1024, "float32", CUDNN, ("float32", 4)),
        (4096, 1024, 1024, "bfloat16", {}, ("bfloat16", 1)),  # Our own kernel keeps its sums short.
        (4096, 1024, 1024, "bfloat16", CUDNN, ("float32", 8)),
        (4096, 1024, 1024, "float16", {"workspace_limit": 0}, ("float32", 8)),
        (4096, 1024, 1020, "bfloat16", CUDNN, ("float32", 8)),
        (4096, 1024, 1023, "float32", CUDNN, ("float32", 8)),  # No whole vectors.
        (8192, 1024, 32, "bfloat16", {}, ("bfloat16", 1)),
        (8192, 1024, 32, "bfloat16", CUDNN, ("float32", 2)),
    ],
)
def test_the_limit_goes_by_the_layer(batch, length, channels, dtype, options, expected):
    case = Conv((batch, length, channels), (3, channels, channels), None, ((1, 1),))
    with jcc.options(**{"rewrites": False} | options):
        assert call_of(case, dtype)[1:] == expected


@pytest.mark.parametrize(("batch", "count"), [(1 << 14, 1), (1 << 16, 4)])
def test_without_tensor_cores_a_sum_may_be_far_longer(batch, count):
    case = Conv((batch, 1024, 1024), (1, 1024, 1024))
    with jcc.options(fallback="error"):
        assert call_of(case, "float32", precision="highest")[2] == count


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("outputs_last", [0, 1])
@pytest.mark.parametrize(
    "case",
    [
        Conv((40, 3000, 2), (4, 2, 3), (3,), ((5, 1),), (2,)),
        Conv((2, 3, 28, 4), (5, 2, 2, 6), (2, 1), ((9, 0), (1, 2)), (1, 3), groups=2),
    ],
)
def test_the_tuner_knows_the_sum_by_which_it_measures_drift(case, dtype, outputs_last):
    attributes = attributes_of(case, "wgrad", dtype, outputs_last=outputs_last)
    element, index, expected, rounding = hooks.uniform_operands(attributes)
    (value,) = np.frombuffer(element, jnp.dtype(dtype))
    operands = [np.full(stored_shape(attributes, role), value) for role in "xy"]
    exact = compute(attributes | {"result_dtype": "float64"}, *operands)
    assert exact.flat[index] == pytest.approx(expected) == exact.max()
    assert abs(float(compute(attributes, *operands).flat[index]) - expected) <= rounding
    assert rounding <= float(jnp.finfo(dtype).eps) / 2 * expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("channels", "groups", "batch", "dtype", "options"),
    [
        (384, 1, 2049, "float16", {}),
        (384, 1, 2049, "float16", {"deterministic": True}),
        (384, 1, 1031, "float32", {}),
        (255, 1, 1031, "float32", {"fallback": "error"}),
        (256, 1, 1031, "float16", {"engine": "cudnn"}),
        (32, 1, 8192, "float16", {}),
        (32, 32, 8192, "float16", {}),
    ],
)
def test_a_long_sum_of_one_sign_is_precise_on_the_slowest_engine_too(
    rng, channels, groups, batch, dtype, options
):
    """The slowest tends to be the one that splits its sum least."""
    kernel = (3, 3, channels // groups, channels)
    example = Conv((1, 32, 32, channels), kernel, None, SAME, groups=groups)
    x, dy = (((1 + normal(rng, example.x) / 2) / 64).astype("float16").astype(dtype) for _ in "xy")
    expected = batch * example.passes(x, np.zeros(kernel), dy)[2]
    case = dataclasses.replace(example, x=(batch, *example.x[1:]))

    def gradient(x, dy):
        return weight_gradient(case)(*(jnp.broadcast_to(a, case.x) for a in (x, dy)))

    with jcc.options(rewrites=False, **options):
        (entry,) = jcc.explain(gradient, x, dy)
        results = [run(gradient, x, dy)]
        if not options:
            with jcc.options(engine=(slowest := entry.candidates[-1].engine)):
                results.append(run(gradient, x, dy, engines=slowest))
    for dw in results:
        np.testing.assert_allclose(np.float64(dw), expected, rtol=5e-3)
