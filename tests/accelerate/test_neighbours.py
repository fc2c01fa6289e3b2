"""What `accelerate` takes in around a convolution, against the plain function on the CPU."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax._src.ad_checkpoint import saved_residuals
from jax.ad_checkpoint import checkpoint_name

import jax_cudnn_conv as jcc
from jax_cudnn_conv import accelerate, explain

from ..helpers.drawn_blocks import KINKED, SMOOTH
from ..helpers.support import (
    ACTIVATIONS,
    assert_close,
    channels_last,
    large_operations,
    lower_for_cuda,
    normal,
    on_cpu,
    passes_in,
    run,
)
from ..helpers.sweeps import grid

pytestmark = pytest.mark.usefixtures("exact")

AROUND = ((0, 0), (1, 1), (1, 1), (0, 0))


def conv(x, w, padding="SAME", stride=1, **more):
    rank = x.ndim - 2
    more.setdefault("dimension_numbers", channels_last(rank))
    return lax.conv_general_dilated(x, w, (stride,) * rank, padding, **more)


def loss(fn):
    return lambda *arguments: jnp.sum(jnp.sin(fn(*arguments)))


def with_gradients(fn, count):
    return jax.value_and_grad(loss(fn), range(count))


def check(fn, *args, tolerance=None):
    """Returns the report on the forward pass."""
    with on_cpu():
        expected = jax.jit(lambda *a: (fn(*a), with_gradients(fn, len(a))(*a)[1]))(*args)
    fast = accelerate(fn)
    got = run(lambda *a: (fast(*a), with_gradients(fast, len(a))(*a)[1]), *args)
    assert_close(got, expected, tolerance)
    return explain(fast, *args)


@pytest.fixture
def data(rng):
    """The channels are as many as the examples, so that a wrong axis still fits."""
    return normal(rng, (4, 6, 5, 4)), normal(rng, (3, 3, 4, 4)) / 6, normal(rng, (1, 1, 1, 4))


def nearest(x, *factors):
    return jax.image.resize(x, tuple(np.multiply(x.shape, (1, *factors, 1))), "nearest")


def by_broadcast(x):
    n, h, w, c = x.shape
    return jnp.broadcast_to(x[:, :, None, :, None], (n, h, 2, w, 2, c)).reshape(n, 2 * h, 2 * w, c)


def channels_first(x, w):
    x = jnp.pad(x.transpose(0, 3, 1, 2).repeat(2, 3), ((0, 0), (0, 0), (2, 0), (0, 1)))
    return conv(x, w, dimension_numbers=("NCHW", "HWIO", "NCHW"))


BY_2, PADDED = "nearest upsampling by 2x2", "zero padding"
BEFORE = {
    "pad": ([PADDED], lambda x, w: conv(jnp.pad(x, AROUND), w, "VALID")),
    "pad, strided": ([PADDED], lambda x, w: conv(jnp.pad(x, AROUND), w, stride=2)),
    "pad twice": ([PADDED], lambda x, w: conv(jnp.pad(jnp.pad(x, AROUND), AROUND), w)),
    "pad, then crop": ([PADDED], lambda x, w: conv(jnp.pad(x, AROUND), w, ((-2, 0), (0, -1)))),
    "pad, transposed": (
        [PADDED],
        lambda x, w: lax.conv_transpose(jnp.pad(x, AROUND), w, (2, 3), "SAME"),
    ),
    "pad, ours": ([PADDED], lambda x, w: jcc.cudnn_conv2d(jnp.pad(x, AROUND), w, activation="elu")),
    "causal in 3-D": (
        [PADDED],
        lambda x, w: conv(
            jnp.pad(x[None], ((0, 0), (2, 0), (1, 1), (1, 1), (0, 0))),
            jnp.stack([w, -w, w * w]),
            "VALID",
        ),
    ),
    "resize": ([BY_2], lambda x, w: conv(nearest(x, 2, 2), w)),
    "repeat": ([BY_2], lambda x, w: conv(x.repeat(2, 1).repeat(2, 2), w)),
    "broadcast": ([BY_2], lambda x, w: conv(by_broadcast(x), w, "VALID")),
    "tile": (
        ["nearest upsampling by 1x2"],
        lambda x, w: conv(jnp.tile(x[:, :, :, None], (1, 1, 1, 2, 1)).reshape(4, 6, 10, 4), w),
    ),
    "one axis": (
        ["nearest upsampling by 3x1"],
        lambda x, w: conv(nearest(x, 3, 1), w, rhs_dilation=(1, 2)),
    ),
    "in 1-D": (["nearest upsampling by 4"], lambda x, w: conv(nearest(x[0], 4), w[0])),
    "in 3-D": (
        ["nearest upsampling by 1x2x2"],
        lambda x, w: conv(nearest(x[None], 1, 2, 2), w[None]),
    ),
    "depthwise": ([BY_2], lambda x, w: conv(nearest(x, 2, 2), w[:, :, :1], feature_group_count=4)),
    "resize, ours": ([BY_2], lambda x, w: jcc.cudnn_conv2d(nearest(x, 2, 2), w)),
    "resize and pad": (
        [BY_2, PADDED],
        lambda x, w: conv(jnp.pad(nearest(x, 2, 2), AROUND), w, "VALID"),
    ),
    "pad and resize": ([BY_2, PADDED], lambda x, w: conv(nearest(jnp.pad(x, AROUND), 2, 2), w)),
    "channels first": (["nearest upsampling by 1x2", PADDED], channels_first),
    "in a jit each": ([BY_2], lambda x, w: jax.jit(conv)(jax.jit(by_broadcast)(x), w)),
    "under vmap": (
        [BY_2, PADDED],
        jax.vmap(lambda x, w: conv(jnp.pad(nearest(x[None], 2, 2), AROUND), w), (0, None)),
    ),
}


@pytest.mark.parametrize("name", BEFORE)
def test_what_precedes_a_layer_is_taken_in(data, name):
    taken, layer = BEFORE[name]
    (entry,) = check(layer, *data[:2])
    assert list(entry.taken_in) == taken
    assert f"loads and stores: {', '.join(taken)}" in str(entry)
    # Nothing as large as the padded or upsampled input is made, but for the result.
    with jcc.options(fallback="error"):
        ((call, _),) = passes_in(accelerate(layer), *data[:2])
    assert any(used.size in (data[0].size, data[0][0].size) for used in call.inputs[:2])


def twice(x, w):
    padded = jnp.pad(x, AROUND)
    return conv(padded, w) * padded


NEAR_MISSES = [
    lambda x, w: conv(jnp.pad(x, AROUND, constant_values=1), w),
    lambda x, w: conv(lax.pad(x, 0.0, [(*e, e[0]) for e in AROUND]), w),
    lambda x, w: conv(lax.pad(x, 0.0, [(-lo, hi, 0) for lo, hi in AROUND]), w),
    lambda x, w: conv(jnp.pad(x, ((1, 0), *AROUND[1:])), w),
    lambda x, w: conv(jax.image.resize(x, (4, 12, 10, 4), "bilinear"), w),
    lambda x, w: conv(jax.image.resize(x, (4, 9, 5, 4), "nearest"), w),
]


@pytest.mark.parametrize("layer", NEAR_MISSES)
def test_a_near_miss_is_left_alone(data, layer):
    assert [entry.taken_in for entry in check(layer, *data[:2])] == [()]


@pytest.mark.parametrize("layer", [twice, lambda x, w: conv(y := nearest(x, 2, 2), w) * y])
def test_what_is_taken_in_may_be_used_elsewhere_too(data, layer):
    assert [len(entry.taken_in) for entry in check(layer, *data[:2])] == [1]


UPSAMPLED = {
    "it is not along": lambda x, w: conv(x.repeat(2, 0), w),
    "strided": lambda x, w: conv(nearest(x, 2, 2), w, stride=2),
    "dilated": lambda x, w: conv(nearest(x, 2, 2), w, rhs_dilation=(2, 2)),
    "with groups": lambda x, w: conv(nearest(x, 2, 2), w[:, :, :2], feature_group_count=2),
}


@pytest.mark.parametrize("reason", UPSAMPLED)
def test_upsampling_that_stays_outside_still_needs_no_scatter(data, reason):
    layer = UPSAMPLED[reason]
    (entry,) = check(layer, *data[:2])
    assert not entry.taken_in
    assert reason in entry.not_joined[0]
    assert "scatter" not in lower_for_cuda(with_gradients(accelerate(layer), 2), *data[:2])


@pytest.mark.parametrize(("size", "pays"), [(4, False), (32, True)])
def test_upsampling_is_taken_in_only_where_it_pays(size, pays):
    x, w = (jax.ShapeDtypeStruct(s, "bfloat16") for s in ((1, size, size, 512), (3, 3, 512, 512)))
    (entry,) = explain(accelerate(lambda x, w: conv(nearest(x, 2, 2), w)), x, w)
    assert (entry.pass_, bool(entry.taken_in)) == ("dgrad" if pays else "fprop", pays)
    assert ("would take longer" in str(entry)) != pays


def test_all_three_passes_do_without_the_padded_copy(data):
    fn = with_gradients(lambda x, w: conv(jnp.pad(x, AROUND), w, "VALID"), 2)
    with on_cpu():
        expected = fn(*data[:2])
    assert_close(run(accelerate(fn), *data[:2]), expected)
    taken = {entry.pass_: entry.taken_in for entry in explain(accelerate(fn), *data[:2])}
    assert taken == {"fprop": (PADDED,), "wgrad": (PADDED,), "dgrad": (PADDED,)}


ROWS = "bias for each example"
AFTER = {
    "batch norm": (
        "sub, mul, bias, relu",
        lambda y, x, b: jax.nn.relu((y - b) * jnp.cos(b) + b * b),
    ),
    "taken from": ("sub", lambda y, x, b: b - y),
    "scale alone": ("mul", lambda y, x, b: b * y),
    "two biases": ("bias, sub", lambda y, x, b: y + b - b * b),
    "embedding": (f"bias, {ROWS}, silu", lambda y, x, b: jax.nn.silu(y + b + x[:, :1, :1])),
    "channels first": (ROWS, lambda y, x, b: y.swapaxes(0, 3) + x[:, :1, :1]),
    "two batch axes": (ROWS, lambda y, x, b: y.reshape(2, 2, -1, 4) + x[:1, :2, :1]),
    "swapped batch axes": (
        ROWS,
        lambda y, x, b: y.reshape(2, 2, -1, 4).swapaxes(0, 1) + x[:2, :2, :1],
    ),
    "a lone number": ("div", lambda y, x, b: y / 9),
    "a scale for each example": ("bias, mul", lambda y, x, b: (y + b) * x[:, :1, :1]),
    "divided by": ("mul, add, div", lambda y, x, b: b / (2 + y * y)),
}


@grid(layer=["plain", "transposed in groups"], name=AFTER)
def test_shifts_and_scales_join(data, name, layer):
    epilogue, after = AFTER[name]

    def block(x, w, b):
        if layer == "plain":
            return after(conv(x, w), x, b)
        return after(conv(x, jnp.flip(w[:, :, :2], (0, 1)), feature_group_count=2), x, b)

    (entry,) = check(block, *data)
    assert (entry.taken_in, entry.epilogue) == ((), epilogue)


@pytest.mark.parametrize("family", ["dense", "pointwise", "depthwise", "narrow", "thin", "cudnn"])
def test_every_engine_takes_a_bias_for_each_example(rng, family):
    window, inputs, width = {
        "pointwise": (1, 64, 64), "depthwise": (3, 64, 1), "narrow": (3, 64, 16), "thin": (3, 3, 3)
    }.get(family, (3, 64, 64))  # fmt: skip
    x, rows = normal(rng, (5, 9, 12, inputs), "bfloat16"), normal(rng, (5, 64), "bfloat16")
    w = (normal(rng, (window, window, width, 64)) / (window * width**0.5)).astype(x.dtype)

    def layer(x, w, rows):
        return jax.nn.relu(conv(x, w, feature_group_count=inputs // width) + rows[:, None, None])

    with on_cpu():
        expected = layer(*(np.float32(a) for a in (x, w, rows)))
    with jcc.options(**{"engine": "cudnn"} if family == "cudnn" else {"autotune": False}):
        assert_close(run(accelerate(layer), x, w, rows), expected)
        assert explain(accelerate(layer), x, w, rows)[0].epilogue == f"{ROWS}, relu"


@pytest.mark.parametrize("outside", [False, True])
def test_an_embedding_joins_an_equinox_layer(rng, outside):
    layer = jax.device_get(eqx.nn.Conv2d(4, 4, 3, key=jax.random.key(0)))
    data = layer, normal(rng, (4, 4, 6, 5)), normal(rng, (4, 4))

    def one(layer, x, embedding):
        return jax.nn.relu(layer(x) + embedding[:, None, None])

    mapped = partial(jax.vmap, in_axes=(None, 0, 0))
    report = check(mapped(accelerate(one) if outside else one), *data)
    assert [entry.epilogue for entry in report] == [f"bias, {ROWS}, relu"]
    with on_cpu():
        assert_close(jax.jit(mapped(accelerate(one)))(*data), mapped(one)(*data))


class Bottleneck(linen.Module):
    dtype: str

    @linen.compact
    def __call__(self, x):
        def normalised(x, **fields):
            y = linen.Conv(16, (3, 3), dtype=self.dtype, **fields)(x)
            return linen.BatchNorm(use_running_average=True, dtype=self.dtype)(y)

        y = normalised(jax.nn.relu(normalised(x, use_bias=False)))
        return jax.nn.relu(normalised(x) + y)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_flaxs_batch_norm_in_inference_leaves_the_weights_alone(rng, dtype):
    model, x = Bottleneck(dtype), normal(rng, (2, 6, 6, 16))
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    draw = lambda a: normal(rng, a.shape) / 12 + np.float32(a.ndim == 1) * 0.7  # noqa: E731
    variables = jax.tree.map(draw, shapes)
    with on_cpu():
        expected = Bottleneck("float32").apply(variables, x)
    y = run(accelerate(model.apply), variables, x)
    assert y.dtype == dtype
    assert (
        np.linalg.norm(np.float32(y) - expected)
        < 2 * jnp.finfo(dtype).eps * np.linalg.norm(expected) + 1e-4
    )
    report = explain(accelerate(model.apply), variables, x)
    assert [entry.taken_in for entry in report] == [()] * 3


def test_haikus_layers_join_under_vmap(rng):
    hk = pytest.importorskip("haiku")

    def network(x):
        y = jax.nn.relu(hk.Conv2D(4, 3, b_init=jnp.ones)(x))
        return hk.BatchNorm(True, True, 0.9)(hk.Conv2D(4, 3)(y), is_training=False)

    model, x = hk.without_apply_rng(hk.transform_with_state(network)), normal(rng, (3, 2, 6, 5, 4))
    average = {
        "average": np.float32([[[[1, 2, 3, 4]]]]),
        "hidden": np.ones((1, 1, 1, 4), "float32"),
        "counter": 1,
    }
    state = {f"batch_norm/~/{name}_ema": average for name in ("mean", "var")}
    names = {"conv2_d": ((3, 3, 4, 4), (4,)), "conv2_d_1": ((3, 3, 4, 4), (4,))}
    params = {k: {"w": normal(rng, w) / 6, "b": normal(rng, b)} for k, (w, b) in names.items()}
    params["batch_norm"] = {name: normal(rng, (1, 1, 1, 4)) for name in ("scale", "offset")}
    mapped = jax.vmap(lambda p, x: model.apply(p, state, x)[0], (None, 0))
    report = check(mapped, params, x)
    assert [entry.epilogue for entry in report] == ["bias, relu", "bias, sub, mul"]


WRITTEN = [
    *ACTIVATIONS.values(),
    *SMOOTH,
    *(function for function, _ in KINKED),
    jax.nn.softplus,
    lambda z: jnp.maximum(0, z),
    lambda z: jnp.minimum(6, jnp.maximum(0.0, z)),
    lambda z: z * lax.clamp(jnp.zeros((), z.dtype), z + 3, jnp.full((), 6, z.dtype)) / 6,
    jax.jit(lambda z: jax.jit(jnp.maximum)(z, 0)),
]


@pytest.mark.jax_range
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_activation_and_its_gradient_join_however_it_is_written(dtype):
    x, w, b = (
        jax.ShapeDtypeStruct(s, dtype) for s in ((8, 32, 32, 64), (3, 3, 64, 64), (1, 1, 1, 64))
    )
    for function in WRITTEN:

        def step(x, w, b, f=function):
            y, pullback = jax.vjp(lambda w, b: conv(f(conv(x, w) + b), w), w, b)
            return pullback(y)

        with jax.default_matmul_precision(None):
            left = large_operations(lower_for_cuda(accelerate(step), x, w, b), x.shape)
        # From JAX 0.12 on, the exact gelu works on a float32's bits, which no region does.
        # Before 0.11, a maximum's derivative tests its result for equality, so XLA may store that.
        tests_equality = jax.__version_info__ < (0, 11) and "maximum" in left
        assert not left or "bitcast_convert" in left or tests_equality


def test_it_keeps_its_own_derivative_at_a_kink():
    kinks = np.float32([-7, -3, -1, 0, 0.5, 3, 6, 7])
    x, w = kinks.reshape(1, 2, 4, 1), np.ones((1, 1, 1, 1), "float32")

    def every(wrap, x):
        layers = [wrap(lambda x, f=function: f(conv(x, w))) for function in WRITTEN]
        return [(layer(x), jax.grad(lambda x, f=layer: f(x).sum())(x)) for layer in layers]

    # Whether -3 / 6 + 0.5 is 0 depends on whether XLA fuses the two, and so on the device.
    with on_cpu():
        fused = jax.jit(partial(every, lambda f: f))(x)
        stepwise = every(lambda f: f, x)
    got = run(partial(every, accelerate), x)
    for ours, one, other in zip(*map(jax.tree.leaves, (got, fused, stepwise)), strict=True):
        ours, one, other = jax.device_get((ours, one, other))
        assert_close(ours, np.where(abs(ours - one) < abs(ours - other), one, other))


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.silu])
def test_a_name_still_tells_a_checkpoint_what_to_save(data, activation):
    def block(x, w, b):
        return jnp.sin(activation(checkpoint_name(conv(x, w), "sums") + b))

    for name, passes in ("sums", 1), ("other", 2):
        policy = jax.checkpoint_policies.save_only_these_names(name)
        fn = jax.checkpoint(block, policy=policy)
        assert check(fn, *data)[0].epilogue == f"bias, {activation.__name__}, sin"
        report = explain(with_gradients(accelerate(fn), 3), *data)
        assert [entry.pass_ for entry in report].count("fprop") == passes
        assert len(saved_residuals(accelerate(fn), *data)) <= len(saved_residuals(fn, *data))


def test_a_region_crosses_the_edge_of_a_jit_with_constants_and_two_results(data):
    # Small, as the loss takes a square's sine, and float32 loses the digits of a large one's.
    gain = np.float32([[[[1, 2, 3, 4]]]]) / 4
    inner = jax.jit(lambda x, w: (jnp.cos(x), conv(x, w) + gain))

    def block(x, w, b):
        other, y = inner(x, w)
        return jax.jit(lambda y: jax.nn.relu(y + b))(y) * other + inner(-x, w)[1] ** 2

    assert [entry.epilogue for entry in check(block, *data)] == [
        "bias, relu, cos, mul",
        "bias, integer_pow, residual",
    ]


def test_the_options_turn_them_off(data):
    def block(x, w, b):
        return conv(nearest(x, 2, 2), w) + b

    with jcc.options(fusion=False, rewrites=False):
        (entry,) = check(block, *data)
    assert (entry.pass_, entry.taken_in, len(entry.not_joined)) == ("fprop", (), 1)
    assert not entry.epilogue
    assert "fusion is off" in entry.not_joined[0]


@pytest.mark.jax_range
def test_a_jit_with_constants_can_be_opened_inside_a_checkpoint(data):
    inner = jax.jit(lambda x, w: conv(x, w) + np.float32([[[[1, 2, 3, 4]]]]))
    block = jax.checkpoint(lambda x, w: jax.nn.relu(inner(x, w)))
    assert [entry.epilogue for entry in check(block, *data[:2])] == ["bias, relu"]
