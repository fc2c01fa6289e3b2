"""Concatenations and splits along the channels, which the calls beside them take as two pieces."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jax_cudnn_conv import accelerate, explain, options

from ..helpers.imagined import planned_for
from ..helpers.norms import with_gradients
from ..helpers.support import (
    channels_last,
    large_operations,
    lower_for_cuda,
    normal,
    on_cpu,
    on_gpu,
    on_hopper,
    run,
)
from ..helpers.sweeps import grid

pytestmark = pytest.mark.skipif(on_gpu() and not on_hopper(), reason="only its kernels take pieces")


@pytest.fixture(autouse=True)
def on_an_h100(forced):
    with planned_for(90):
        yield


def conv(x, w, stride=1):
    return lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", None, None, channels_last(2))


def norm(x):
    groups = x.astype("float32").reshape(len(x), -1, 4, x.shape[-1] // 4)
    return jax.nn.standardize(groups, (1, 3)).reshape(x.shape).astype(x.dtype)


def plain_skip(join, a, b, w, v, u, bias):
    return conv(join([jnp.tanh(a), conv(b, u) + bias]), w)


def residual_block(join, a, b, w, v, u, bias):
    x = join([jnp.tanh(a), conv(b, u) + bias])
    return conv(jax.nn.silu(norm(x)), w) + conv(x, v)


def gated(join, a, b, w, v, u, bias):
    y, gate = jnp.split(conv(join([a, b]), jnp.concatenate([w, -w[::-1]], -1), 2), 2, -1)
    return y * jax.nn.sigmoid(gate)


def draw(rng, dtype="float32", first=128, second=64):
    shapes = [(3, 17, 18, first), (3, 17, 18, second)]
    shapes += [(k, k, n, 64) for k, n in ((3, first + second), (1, first + second))]
    shapes += [(3, 3, second, second), (1, 1, 1, second)]
    scales = 1, 1, 0.03, 0.08, 0.05, 1
    return [(s * normal(rng, n)).astype(dtype) for n, s in zip(shapes, scales, strict=True)]


def along(axis):
    return partial(jnp.concatenate, axis=axis)


def calls_in_pieces(fn, *arguments):
    return len(re.findall("piece_slots", lower_for_cuda(fn, *arguments)))


def check(block, arguments, bound):
    with on_cpu():
        expected = jax.jit(with_gradients(block))(*(a.astype("float32") for a in arguments))
    got = run(with_gradients(accelerate(block)), *arguments)
    for a, b in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        assert a.shape == b.shape
        assert jnp.all(abs(a - b) <= bound * (abs(b) + jnp.sqrt(jnp.mean(b**2))))


@grid(block=[plain_skip, residual_block, gated], dtype=["float32", "bfloat16"])
def test_values_and_gradients_with_pieces(rng, block, dtype):
    block, arguments = partial(block, along(-1)), draw(rng, dtype)
    assert calls_in_pieces(with_gradients(accelerate(block)), *arguments) >= 3
    check(block, arguments, 0.02 if dtype == "float32" else 0.15)


def test_a_skip_is_not_copied_in_either_direction(rng):
    step = jax.grad(lambda *a: accelerate(plain_skip)(along(-1), *a).sum(), range(6))
    arguments = draw(rng)
    assert "concatenate" not in large_operations(lower_for_cuda(step, *arguments), (3, 17, 18, 64))
    assert "slice" not in large_operations(lower_for_cuda(step, *arguments), (3, 17, 18, 64))
    assert {name for entry in explain(step, *arguments) for name in entry.taken_in} == {
        "concatenation",
        "split",
    }


def test_a_projections_gradient_waits_to_take_the_norms(rng):
    """Then no kernel of its own has to add the two, or sum the bias's gradient."""

    def step(*arguments):
        y, pullback = jax.vjp(accelerate(partial(residual_block, along(-1))), *arguments)
        return pullback(y)

    arguments = draw(rng)
    (last,) = (entry for entry in explain(step, *arguments) if "split" in entry.taken_in)
    assert "w(1, 1, 192, 64)" in last.shapes
    assert "sum" in last.epilogue


def test_the_layer_with_more_arithmetic_adds_the_residual(rng):
    report = explain(accelerate(partial(residual_block, along(-1))), *draw(rng))
    (adding,) = (entry for entry in report if "residual" in entry.epilogue)
    assert "w(3, 3, 192, 64)" in adding.shapes


NEAR_MISSES = {
    "a first piece that ends within a row": (along(-1), 40),
    "three pieces": (lambda pair: jnp.concatenate([*jnp.split(pair[0], 2, -1), pair[1]], -1), 128),
    "along the height": (lambda pair: along(1)([along(-1)(pair)] * 2)[:, 3:20], 128),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_concatenations_are_made(rng, name):
    join, first = NEAR_MISSES[name]
    block, arguments = partial(plain_skip, join), draw(rng, first=first)
    assert not calls_in_pieces(accelerate(block), *arguments)
    check(block, arguments, 0.02)


def test_a_concatenated_bias_is_an_ordinary_operand(rng):
    def block(a, b, w, v, u, bias):
        return conv(b, jnp.concatenate([u, -u], -1)) + jnp.concatenate([bias, jnp.sin(bias)], -1)

    check(block, draw(rng), 0.02)


def test_a_concatenation_that_is_also_a_result_is_made_once(rng):
    a, b, w, *_ = draw(rng)
    both = accelerate(lambda a, b, w: (x := along(-1)([a, b]), conv(x, w)))
    assert not calls_in_pieces(both, a, b, w)


def test_a_program_for_any_gpu_has_no_pieces(rng):
    """Only one family takes them, and others would need memory outside of XLA's pool."""
    block, arguments = accelerate(partial(plain_skip, along(-1))), draw(rng)
    assert calls_in_pieces(block, *arguments) == 1
    for capability in (None, 80):
        with planned_for(capability):
            assert not calls_in_pieces(block, *arguments)
    checks = [jax.export.DisabledSafetyCheck.custom_call("jax_cudnn_conv")]
    export = jax.export.export(jax.jit(block), platforms=["cuda"], disabled_checks=checks)
    assert "piece_slots" not in export(*arguments).mlir_module()


@pytest.mark.parametrize("option", [{"fusion": False}, {"workspace_limit": 0}, {"engine": "cudnn"}])
def test_options_that_leave_a_concatenation_to_xla(rng, option):
    with options(**option):
        assert not calls_in_pieces(accelerate(partial(plain_skip, along(-1))), *draw(rng))
