"""`accelerate` keeps the user's arithmetic: its zeros, signs, cancellations and range."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

import jax_cudnn_conv as jcc
import jax_cudnn_conv.linen
from jax_cudnn_conv import accelerate, explain

from ..helpers.support import assert_close, channels_last, lower_for_cuda, normal, on_cpu, run

pytestmark = pytest.mark.usefixtures("through_the_pass")

SPACE = (1, 2)


def conv(x, w, padding="SAME", **more):
    rank, groups = x.ndim - 2, x.shape[-1] // w.shape[-2]
    return lax.conv_general_dilated(
        x, w, (1,) * rank, padding, None, None, channels_last(rank), groups, **more
    )


def standardised(x, axes=SPACE):
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


@pytest.fixture
def data(rng):
    return normal(rng, (3, 9, 7, 8)), normal(rng, (3, 3, 8, 8)) / 8


@pytest.mark.parametrize(
    "norm",
    [
        lambda z: z * lax.rsqrt((z**2).mean(SPACE, keepdims=True)),
        lambda z: z / z.std(SPACE, keepdims=True),
        lambda z: z / z.std(SPACE, keepdims=True) + 0 * z.mean(SPACE, keepdims=True),
    ],
    ids=["rms", "deviation", "with a shift that is zero"],
)
def test_a_norm_that_subtracts_nothing_keeps_zeros_and_tiny_values(data, norm):
    x = np.where(data[0] > 0, data[0], np.float32(1e-20) * np.round(data[0]))
    with on_cpu():
        expected = norm(x)
    np.testing.assert_allclose(jax.jit(accelerate(norm))(x), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "norm",
    [
        lambda v: v / jnp.sqrt((v * v).sum((0, 1, 2), keepdims=True)),
        lambda v: standardised(v, (0, 1, 2)),
    ],
    ids=["weight norm", "weight standardisation"],
)
@pytest.mark.parametrize("convolve", [conv, jcc.cudnn_conv2d])
def test_statistics_of_weights_are_no_norm(data, norm, convolve):
    layer = accelerate(lambda x, w: convolve(x, (2 * norm(w)).astype(x.dtype)))
    assert not explain(layer, data[0].astype("bfloat16"), data[1]).neighbours


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_scaled_stencil_of_a_constant_field_is_zero(rng, dtype):
    taps = np.array([-1, 16, -30, 16, -1], jnp.dtype(dtype))
    w, spacing = np.tile(taps[:, None, None], (1, 1, 4)), 2 + normal(rng, (1, 1, 4), dtype) ** 2
    layer = accelerate(lambda x, w, h: conv(x, w, "VALID") / h)
    np.testing.assert_array_equal(run(layer, np.full((2, 20, 4), 96, w.dtype), w, spacing), 0)


@pytest.mark.parametrize(
    "before",
    [conv, lambda x, _: standardised(x), lambda x, _: standardised(x) + 0.5],
    ids=["layer", "norm", "shifted norm"],
)
def test_a_zero_divisor_gives_infinities_of_the_right_sign(exact, data, before):
    def block(x, w, t):
        return jnp.tanh(before(x, w) / t)

    t = np.arange(8, dtype="float32").reshape(1, 1, 1, 8)
    with on_cpu():
        expected = block(*data, t)
    assert_close(jax.jit(accelerate(block))(*data, t), expected)


def test_a_scale_for_each_example_makes_no_weights_for_each(data):
    one = accelerate(lambda x, w, keep: jax.nn.relu(conv(x[None], w)[0] * keep[None, None]))
    (entry,) = explain(jax.vmap(one, (0, None, 0)), *data, data[0][:, 0, 0])
    assert "w(3, 3, 8, 8)" in entry.shapes


def test_a_small_shift_is_not_lost_beside_a_large_one_that_cancels():
    x, w = np.full((1, 4, 8), 128, "bfloat16"), np.ones((1, 8, 8), "bfloat16")
    large, small = (np.full((1, 1, 8), value, "bfloat16") for value in (1024, 0.5))
    layer = accelerate(lambda x, w, a, b: conv(x, w) - a + b)
    np.testing.assert_array_equal(run(layer, x, w, large, small), 0.5)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w, **more: accelerate(lambda: conv(x.repeat(2, 1), w, **more))(),
        lambda x, w, **more: jcc.cudnn_conv1d(x, w, upsample=2, **more),
    ],
    ids=["found", "asked for"],
)
def test_upsampling_neither_overflows_nor_rounds_a_wide_result(rng, layer):
    x, w = np.full((1, 6, 8), 2.0**-10, "float16"), np.full((3, 8, 8), 40000, "float16")
    np.testing.assert_array_equal(run(layer, x, w)[0, 1:-1], 937.5)
    x, w = normal(rng, x.shape, "bfloat16"), normal(rng, w.shape, "bfloat16")
    with on_cpu():
        expected = conv(np.float32(x).repeat(2, 1), np.float32(w))
    assert_close(run(lambda x, w: layer(x, w, preferred_element_type="float32"), x, w), expected)


def everything(x, w):
    """Every pattern, with NumPy's scalars for its numbers."""
    one = np.ones((), x.dtype)[()]
    x = jnp.pad(x.repeat(np.int64(2), 1), ((0, 0), (1, 1), (0, 0), (0, 0)))
    y = jax.nn.silu(conv(x, w) + w[:1, :1, :1] + one) * one
    y = standardised(conv(y, w).astype("float32")) + x.astype("float32").std(SPACE, keepdims=True)
    return linen.max_pool(jax.nn.relu(y), (2, 2), (2, 2))


@pytest.mark.jax_range
@pytest.mark.parametrize(
    "mode", [jax.checking_leaks, lambda: jax.debug_nans(True)], ids=["leaks", "nans"]
)
def test_jaxs_checks_find_nothing(exact, data, mode):
    step = lambda f: jax.value_and_grad(lambda w: jnp.sin(f(data[0], w)).sum())  # noqa: E731
    with on_cpu():
        expected = jax.jit(step(everything))(data[1])[1]
    with mode():
        for wrap in jax.jit, lambda f: f:
            np.testing.assert_allclose(
                wrap(step(accelerate(everything)))(data[1])[1], expected, atol=2e-3
            )


def test_debug_nans_still_finds_a_nan(data):
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        accelerate(lambda x, w: jnp.sqrt(standardised(conv(x, w))))(*data)


@pytest.mark.parametrize("result", [None, "float32"])
def test_float8_runs_as_it_is_written(data, result):
    def layer(x, w):
        y = conv(
            jnp.pad(x.repeat(2, 1), ((0, 0), (1, 1), (0, 0), (0, 0))),
            w,
            preferred_element_type=result,
        )
        bias = w[:1, :1, :1].astype(y.dtype)
        return jax.nn.relu(y + bias + bias).astype("float32")

    x, w = (a.astype(jnp.float8_e4m3fn) for a in data)
    with on_cpu():
        plain, fast = (
            jax.jit(jax.value_and_grad(lambda w, f=f: ((y := f(x, w)).mean(), y), has_aux=True))(w)
            for f in (layer, accelerate(layer))
        )
    assert_close(jax.tree.map(np.float32, fast), jax.tree.map(np.float32, plain))


def test_numpys_scalars_serve_as_options_and_sizes(data):
    with jcc.options(autotune=np.False_, workspace_limit=np.int32(1 << 20), engine=np.str_("auto")):
        layer = jcc.linen.Conv(np.int64(4), np.int64(3), np.int8(2))
        y, _ = jax.eval_shape(layer.init_with_output, jax.random.key(0), data[0][0])
    assert y.shape == (9, 4, 4)


def test_dropout_keeps_its_mask_and_not_the_random_numbers(data):
    def block(x, w):
        y = jax.nn.silu(conv(x, w))
        return conv(jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, y.shape), y, 0), w)

    step = jax.grad(lambda f, *a: jnp.sin(f(*a)).sum(), (1, 2))
    with on_cpu():
        expected = step(block, *data)
    fast = partial(step, accelerate(block))
    with jcc.options(engine="kernel"), jax.default_matmul_precision("highest"):
        assert lower_for_cuda(fast, *data).count("whole bool") == 2
        assert_close(run(fast, *data), expected)
