"""Mixed precision on request. DRAWN_PROGRAMS sets the number of drawn blocks."""

import contextlib
import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax

import jax_cudnn_conv as jcc
from jax_cudnn_conv import accelerate
from jax_cudnn_conv._passes import activations
from jax_cudnn_conv._runtime.options import current_options

from ..helpers.drawn_blocks import draw_block
from ..helpers.drawn_cell_steps import BLOCK_STEPS
from ..helpers.imagined import planned_for
from ..helpers.support import (
    as_on_cuda,
    assert_close,
    channels_last,
    handler_calls,
    lower_for_cuda,
    normal,
    on_cpu,
    on_gpu,
    run,
)
from ..helpers.sweeps import seeds
from .test_drawn_programs import with_gradients

conv = partial(
    lax.conv_general_dilated,
    window_strides=(1, 1),
    padding="SAME",
    dimension_numbers=channels_last(2),
)
X, W = (8, 16, 16, 32), (3, 3, 32, 32)


def mixed(function):
    return jcc.options(compute_dtype="bfloat16")(accelerate(function))


def rounded(array):
    return np.float32(np.asarray(array).astype(jnp.bfloat16))


@pytest.fixture(autouse=True)
def on_hopper():
    with contextlib.nullcontext() if on_gpu() else planned_for(90):
        yield


@pytest.fixture
def data(rng):
    return normal(rng, X), normal(rng, W) / 17


def test_products_get_rounded_operands_and_add_up_in_float32(rng, data):
    def products(conv, x, w, dy):
        y, pullback = jax.vjp(conv, x, w)
        return y, *pullback(dy), x @ w[0, 0]

    arrays = *data, normal(rng, X)
    y, dx, dw, product = results = run(mixed(partial(products, conv)), *arrays)
    assert {result.dtype.name for result in results} == {"float32"}
    with on_cpu():
        expected = products(conv, *map(rounded, arrays))
    assert_close((y, dx, dw), expected[:3], "bfloat16")
    assert_close(product, expected[3], "float32")
    np.testing.assert_array_equal(y, rounded(y))


@pytest.mark.jax_range
def test_what_xla_runs_is_rounded_too_on_any_platform(rng):
    """cuDNN takes no fourth spatial axis."""

    def model(x, w):
        return lax.conv(x, w, (1,) * 4, "VALID") @ x[0, 0, 0, 0, 1:]

    x, w = normal(rng, (2, 8, 3, 3, 3, 3)), normal(rng, (8, 8, 2, 2, 2, 2))
    # On a GPU, XLA widens this layer's operands again, and may then leave both casts out.
    as_written = {"xla_allow_excess_precision": False}
    with as_on_cuda():
        got = jax.jit(mixed(model), compiler_options=as_written)(x, w)
    with on_cpu():
        expected = (
            rounded(lax.conv(rounded(x), rounded(w), (1,) * 4, "VALID"))
            @ rounded(x)[0, 0, 0, 0, 1:]
        )
    assert np.median(abs(got - expected)) < 1e-4
    exported = jax.export.export(jax.jit(mixed(model)), platforms=["cpu", "cuda"])(x, w)
    with on_cpu():
        assert np.median(abs(exported.call(x, w) - expected)) < 1e-4


@pytest.mark.parametrize("precision", ["high", "highest"])
def test_a_precision_is_respected(data, precision):
    def products(x, w, **given):
        return conv(x, w, **given), jcc.cudnn_conv2d(x, w, **given), jnp.dot(x, w[0, 0], **given)

    assert "bf16" not in lower_for_cuda(mixed(partial(products, precision=precision)), *data)
    with jax.default_matmul_precision(precision):
        assert "bf16" not in lower_for_cuda(mixed(products), *data)
    assert ['dtype = "bfloat16"' in call for call in handler_calls(mixed(products), *data)] == [
        True
    ]


def test_it_is_never_the_default_and_a_block_can_opt_out(data):
    def model(x, w):
        with jcc.options(compute_dtype=None):
            x = conv(x, w)
        return conv(jcc.disabled()(jnp.dot)(x, w[0, 0]), w)

    assert "bf16" not in lower_for_cuda(accelerate(conv), *data)
    text = lower_for_cuda(mixed(model), *data)
    assert re.findall(r'\bdtype = "(\w+)"', text) == ["float32", "bfloat16"]
    assert "bf16" not in next(line for line in text.splitlines() if "dot_general" in line)


class Network(linen.Module):
    @linen.compact
    def __call__(self, x):
        def normalised(x):
            return linen.BatchNorm(False)(linen.Conv(64, (3, 3))(x))

        skip = x = linen.relu(normalised(x))
        x = linen.max_pool(x, (2, 2), (2, 2))
        for _ in range(2):
            x = linen.relu(x + normalised(linen.silu(normalised(x))))
        x = jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skip], -1)
        x = linen.Conv(64, (3, 3), padding="CIRCULAR")(x)
        return linen.Dense(10)(x.mean((1, 2)))


def test_our_calls_pass_no_large_tensor_in_float32():
    x = jax.ShapeDtypeStruct((16, 64, 64, 8), "float32")
    variables = jax.eval_shape(Network().init, jax.random.key(0), x)
    step = jax.grad(lambda v, x: jnp.sin(Network().apply(v, x, mutable=True)[0]).sum())
    text = lower_for_cuda(mixed(step), variables, x)
    calls = [line for line in text.splitlines() if "custom_call @jax_cudnn_conv" in line]
    dtypes = re.findall(r"tensor<16x\d\dx\d\dx\d+x(b?f\d+)>", "".join(calls))
    assert len(dtypes) > 40
    assert set(dtypes) == {"bf16"}


def test_an_optimisers_arithmetic_keeps_every_bit(rng):
    """With two steps in one program, the first one's new weights are the second one's operands."""
    x, adam = normal(rng, (2, 8, 8, 128)), optax.sgd(1e-9, momentum=0.9)
    params = normal(rng, (3, 3, 128, 128)) / 34, normal(rng, (128, 512)) / 11

    def two_steps(params):
        moments = adam.init(params)
        for _ in range(2):
            gradients = jax.grad(lambda p: jnp.sin(conv(x, p[0]) @ p[1]).sum())(params)
            updates, moments = adam.update(gradients, moments)
            params = optax.apply_updates(params, updates)
        return params, gradients[1]

    got, gradient = run(mixed(two_steps), params)
    with on_cpu():
        assert_close(got, jax.jit(two_steps)(params)[0], "float32")
    assert np.mean(gradient == rounded(gradient)) < 0.01


@pytest.mark.parametrize("given", ["data", "grid", "counted"])
def test_what_float32_data_is_added_to_stays_float32(data, given):
    """Such data may be the coordinates that a flow network refines, where bfloat16 has steps of
    4."""

    def refine(x, w):
        grid = 1000.25 + (jnp.arange(16) if given == "counted" else jnp.arange(16.0)).reshape(16, 1)
        start = x + 1000 if given == "data" else jnp.broadcast_to(grid, X)
        moved = start + conv(x, w) / 100 + conv(-x, w[::-1]) / 100
        return jnp.square(moved - start).mean((0, 1, 2)), conv(jnp.sin(moved), w).mean((0, 1, 2))

    with on_cpu():
        expected = jax.jit(refine)(*data)
    np.testing.assert_allclose(run(mixed(refine), *data)[0], expected[0], 0.02)


def test_a_sharded_batch_gives_the_same_values(data):
    def loss(x, w):
        return jnp.sin(jcc.cudnn_conv2d(jnp.tanh(jcc.cudnn_conv2d(x, w) @ w[0, 0]), w)).sum()

    step = jax.grad(loss, 1)
    with on_cpu():
        expected = jax.jit(step)(*data)
    devices = jax.devices()[:2]
    for kind in (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto):
        mesh = jax.make_mesh((len(devices),), ("batch",), (kind,), devices=devices)
        with as_on_cuda(), jax.set_mesh(mesh):
            lowered = jax.jit(mixed(step)).lower(
                x := jax.device_put(data[0], jax.P("batch")), data[1]
            )
            assert "bf16" in lowered.as_text()
            got = lowered.compile()(x, data[1])
        assert np.linalg.norm(got - np.asarray(expected)) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("mix", ["plain", "cells"])
@pytest.mark.parametrize("seed", seeds(3, 500, "DRAWN_PROGRAMS"))
def test_a_block_is_as_near_to_float32_as_it_is_in_bfloat16(mix, seed):
    steps = BLOCK_STEPS if mix == "cells" else ()
    whole, arguments, story = draw_block(np.random.default_rng([18, seed]), False, steps)
    print(*story, sep="\n")
    arguments = jax.tree.map(rounded, arguments)
    step = with_gradients(lambda *a: whole(lambda s: s, *a)[0])
    with on_cpu():
        exact = jax.jit(step)(*arguments)
        in_16_bits = jax.jit(step)(*jax.tree.map(lambda a: a.astype(jnp.bfloat16), arguments))
    with (
        jcc.options(engine="kernel", autotune=False),
        mock.patch.object(activations, "_LEAST_ELEMENTS", 0),
    ):
        results = run(mixed(step), *arguments)
    for got, want, theirs in zip(*map(jax.tree.leaves, (results, exact, in_16_bits)), strict=True):
        assert got.dtype == want.dtype
        got, want, theirs = map(np.float64, (got, want, theirs))
        bound = 4 * abs(theirs - want).max() + 0.016 * (abs(want) + np.sqrt(np.mean(want**2)) + 1)
        assert np.all(abs(got - want) <= bound), np.max(abs(got - want) / bound)


def test_compare_shows_its_error_beside_the_plain_runs(data):
    def model(params, x):
        return conv(jnp.tanh(conv(x, params["w"])), params["w"])

    with as_on_cuda(), jcc.options(compute_dtype="bfloat16"):
        report = jcc.compare(model, {"w": data[1]}, data[0])
    assert report.agrees
    for whole in (d for d in report.with_gradients.differences if not d.name):
        assert 3 * whole.plain < 2e-3 < whole.accelerated < 1e-2


@pytest.mark.parametrize("given", ["bfloat16", " BF16 ", jnp.bfloat16, np.dtype(jnp.bfloat16)])
def test_the_dtype_may_be_written_in_any_usual_way(given):
    with jcc.options(compute_dtype=given):
        assert current_options().compute_dtype == "bfloat16"
        with jcc.options(compute_dtype=jnp.float32):
            assert current_options().compute_dtype is None


@pytest.mark.parametrize("given", ["float16", jnp.float16, True, "half precision"])
def test_another_dtype_is_refused(given):
    with pytest.raises(ValueError, match='compute_dtype must be "bfloat16" or None'):
        jcc.set_options(compute_dtype=given)
