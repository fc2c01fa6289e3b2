"""Norms under `accelerate`, as frameworks and people write them, against the same in float64."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import jax_cudnn_conv as jcc
from jax_cudnn_conv import accelerate, explain

from ..helpers.support import assert_close, channels_last, lower_for_cuda, normal, on_cpu, run
from ..helpers.sweeps import grid

pytestmark = pytest.mark.usefixtures("exact")

SPACE, EVERY = (1, 2), (0, 1, 2)


def conv(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, channels_last(2))


def of_flax(layer, **call):
    def norm(x, p):
        variables = {"params": {"scale": p[0].ravel(), "bias": p[1].ravel()}}
        variables["batch_stats"] = {"mean": jnp.zeros(x.shape[-1]), "var": jnp.ones(x.shape[-1])}
        y, state = layer.apply(variables, x, mutable="batch_stats", **call)
        return y + sum(state["batch_stats"].values())[None, None, None].astype(y.dtype)

    return norm


def of_nnx(make):
    def norm(x, p):
        layer = make(x.shape[-1], rngs=nnx.Rngs(0), param_dtype=p.dtype)
        layer.scale[...], layer.bias[...] = p[0].ravel(), p[1].ravel()
        return layer(x)

    return norm


def first(norm):
    """On one channels-first example at a time, as in Equinox."""
    mapped = lambda x, p: jax.vmap(norm, (0, None), axis_name="batch")(x, p)  # noqa: E731
    return lambda x, p: mapped(x.transpose(0, 3, 1, 2), p.reshape(2, -1)).transpose(0, 2, 3, 1)


def equinox_group_norm(x, p):
    return eqx.tree_at(lambda m: (m.weight, m.bias), eqx.nn.GroupNorm(2, len(x)), tuple(p))(x)


def equinox_batch_norm(x, p):
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(
        len(x), "batch", mode="batch", dtype=x.dtype
    )
    return eqx.tree_at(lambda m: (m.weight, m.bias), layer, tuple(p))(x, state)[0]


def of_haiku(name, **fields):
    def norm(x, p):
        hk = pytest.importorskip("haiku")
        call = {"is_training": True} if name == "BatchNorm" else {}
        model = hk.transform_with_state(lambda x: getattr(hk, name)(**fields, name="n")(x, **call))
        params, state = jax.eval_shape(model.init, jax.random.key(0), x)
        params = {"n": {k: p[int(k == "offset")].reshape(v.shape) for k, v in params["n"].items()}}
        return model.apply(params, jax.tree.map(jnp.zeros_like, state), None, x)[0]

    return norm


def as_keras(x, p):
    mean, variance = x.mean(EVERY, keepdims=True), jnp.var(x, EVERY, keepdims=True)
    inverse = lax.rsqrt(variance + 1e-3) * p[0]
    return x * inverse + (p[1] - mean * inverse)


def centred_first(x, p):
    d = x - x.mean(SPACE, keepdims=True)
    return p[0] * (d / jnp.sqrt((d * d).mean(SPACE, keepdims=True) + 1e-5)) + p[1]


def with_film(x, p):
    y = linen.GroupNorm(2, use_scale=False, use_bias=False).apply({}, x + p[1])
    embedding = jnp.sin(jnp.arange(len(x))[:, None, None, None] * p[0])
    return y * (1 + embedding) + embedding**2


def as_tokens(x, p):
    flat = x.reshape(len(x), -1, 2, x.shape[-1] // 2)
    mean, deviation = flat.mean((1, 3), keepdims=True), flat.std((1, 3), keepdims=True)
    return ((flat - mean) / (deviation + 1e-5)).reshape(x.shape) * p[0]


AFFINE = {"create_scale": True, "create_offset": True}
NORMS = {
    "linen batch": of_flax(linen.BatchNorm(False)),
    "linen batch, two passes": of_flax(linen.BatchNorm(False, use_fast_variance=False)),
    "linen group": of_flax(linen.GroupNorm(2)),
    "linen group, a single one": of_flax(linen.GroupNorm(1)),
    "linen instance": of_flax(linen.InstanceNorm()),
    "nnx batch": of_nnx(nnx.BatchNorm),
    "nnx group": of_nnx(partial(nnx.GroupNorm, num_groups=4)),
    "equinox group": first(equinox_group_norm),
    "equinox instance, pooled over vmap": first(equinox_batch_norm),
    "haiku batch": of_haiku("BatchNorm", **AFFINE, decay_rate=0.9),
    "haiku group": of_haiku("GroupNorm", groups=2),
    "haiku instance": of_haiku("InstanceNorm", **AFFINE),
    "keras-like batch": as_keras,
    "jitted batch": jax.jit(as_keras),
    "centred instance": centred_first,
    "film group": with_film,
    "tokens group": as_tokens,
    "float32 group": lambda x, p: jax.nn.silu(as_tokens(x.astype(p.dtype), p)).astype(x.dtype),
    "uncentred instance": lambda x, p: x * lax.rsqrt((x**2).mean(SPACE, keepdims=True)) * p[0],
}


@pytest.fixture
def data(rng):
    return normal(rng, (4, 6, 5, 8)), normal(rng, (3, 3, 8, 8)) / 8, normal(rng, (2, 1, 1, 1, 8))


def between(norm):
    def block(x, w, p):
        y = jax.nn.silu(norm(conv(x, w) + p[1], p))
        return jax.nn.relu(norm(conv(y, w), p) + x)

    return lambda x, w, p: conv(y := block(x, w, p), w) + y


def loss(fn):
    return lambda *arguments: jnp.sum(jnp.sin(fn(*arguments).astype(arguments[-1].dtype)))


def with_gradients(fn):
    return lambda *a: (fn(*a), jax.grad(loss(fn), range(len(a)))(*a))


def close(got, want, bound=1e-4):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.linalg.norm(a - b) <= bound * np.linalg.norm(b)


PLACES = {
    "after a bias": lambda norm, x, w, p: conv(jax.nn.silu(norm(conv(x, w) + p[1], p)), w),
    "before a residual": lambda norm, x, w, p: conv(y := jax.nn.relu(norm(x, p) + x), w) + y,
}


@grid(name=NORMS, place=PLACES)
def test_a_restated_norm_has_the_same_values_and_gradients(data, name, place):
    block = partial(PLACES[place], NORMS[name])
    with on_cpu():
        expected = jax.jit(with_gradients(block))(*data)
    assert "norm_affine" in str(jax.make_jaxpr(accelerate(block))(*data))
    close(run(with_gradients(accelerate(block)), *data), expected)


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_restated_however_it_is_written(data, name):
    block = between(NORMS[name])
    report = explain(jax.grad(loss(accelerate(block))), *data)
    assert [(n.kind, n.taken) for n in report.neighbours] == [
        (f"{name.split()[1].strip(',')} norm", True)
    ] * 2
    # No sum over anything large is left, but for the loss's.
    jaxpr = jax.make_jaxpr(accelerate(block))(*data)
    assert all(e.invars[0].aval.size <= 32 for e in jaxpr.eqns if e.primitive.name == "reduce_sum")
    assert str(jaxpr).count("norm_affine") == 2


def layer_norm(x, p):
    return linen.LayerNorm().apply({"params": {"scale": p[0].ravel(), "bias": p[1].ravel()}}, x)


NOT_NORMS = {
    "layer norm": layer_norm,
    "bare layer norm": lambda x, p: jax.nn.standardize(x),
    "rms norm": lambda x, p: x * lax.rsqrt((x**2).mean(-1, keepdims=True)) * p[0],
    "pixel norm": first(lambda x, p: x * lax.rsqrt((x**2).mean(0, keepdims=True))),
    "by position": lambda x, p: x / jnp.sqrt((x**2).sum(0, keepdims=True)),
    "centring alone": lambda x, p: (x - x.mean(SPACE, keepdims=True)) * p[0],
    "a penalty": lambda x, p: x * p[0] + (x**2).mean(SPACE, keepdims=True),
    "of another array": lambda x, p: x / jnp.sin(x).std(SPACE, keepdims=True),
    "cubes": lambda x, p: x / (1 + (x**3).mean(SPACE, keepdims=True) ** 2),
    "a stopped gradient": lambda x, p: x / lax.stop_gradient(x).std(SPACE, keepdims=True),
    "of a rounded copy": lambda x, p: (
        x / x.astype("bfloat16").astype(x.dtype).std(SPACE, keepdims=True)
    ),
}


@pytest.mark.parametrize("name", NOT_NORMS)
def test_what_is_no_such_norm_is_left_alone(data, name):
    assert "norm_" not in str(jax.make_jaxpr(accelerate(between(NOT_NORMS[name])))(*data))


def test_explain_says_why_a_norm_was_left(data):
    def how(norm, block=between):
        report = explain(accelerate(block(norm)), *data)
        assert "norm_" not in str(jax.make_jaxpr(accelerate(block(norm)))(*data))
        assert not report.neighbours[0].taken
        return " ".join(str(report).split())

    masked = of_flax(linen.BatchNorm(False), mask=data[0] > -1)
    assert "left to XLA, as it is masked" in how(masked)
    alone = lambda norm: lambda x, w, p: norm(x[0], p.reshape(2, -1)[:, :6])  # noqa: E731
    assert "channels are not last" in how(equinox_group_norm, alone)
    with jcc.options(norms=False):
        assert "the option norms is off" in how(NORMS["linen batch"])


def _linear_part(fn):
    def transposed_twice(x, w, p):
        y, pullback = jax.vjp(fn, x, w, p)
        return jax.linear_transpose(jax.jit(pullback), y)((x, w, p))

    return transposed_twice


TRANSFORMS = {
    "jvp": lambda f: lambda *a: jax.jvp(f, a, a),
    "second order": lambda f: jax.grad(loss(jax.jit(jax.grad(loss(f)))), (0, 1, 2)),
    "forward over reverse": lambda f: lambda *a: jax.jvp(jax.jit(jax.grad(loss(f), 1)), a, a),
    "transposed twice": _linear_part,
    "checkpoint": lambda f: with_gradients(jax.checkpoint(f, policy=jcc.convs_saveable)),
    "scan": lambda f: with_gradients(lambda x, *a: lax.map(lambda x: f(x, *a), jnp.stack([x, -x]))),
    "vmap": lambda f: (
        lambda x, *a: jax.vmap(jax.jit(with_gradients(f)), (2, None, None))(
            jnp.stack([x, -x], 2), *a
        )
    ),
    "vmap of parameters": lambda f: (
        lambda x, w, p: jax.vmap(partial(with_gradients(f), x, w))(jnp.stack([p, -p]))
    ),
}


@pytest.mark.jax_range
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(data, name):
    norm = NORMS["linen group" if len(name) % 2 else "linen batch"]
    with on_cpu(), jax.enable_x64(True):
        block, data = between(norm), [np.float64(a) for a in data]
        got, expected = (jax.jit(TRANSFORMS[name](f))(*data) for f in (accelerate(block), block))
    close(got, expected, 1e-9)


def test_outside_of_grad_and_eagerly(data):
    block = between(NORMS["linen batch"])
    with on_cpu():
        expected = jax.jit(with_gradients(block))(*data)
        close(jax.jit(accelerate(with_gradients(block)))(*data), expected)
        close(with_gradients(accelerate(block))(*data), expected)


LAYERS = {
    "dense": (3, 64),
    "pointwise": (1, 64),
    "depthwise": (3, 1),
    "narrow": (3, 16),
    "thin": (3, 8),
}


@pytest.mark.jax_range
@grid(kind=["batch", "group"], family=LAYERS)
def test_the_sums_ride_in_the_convolutions_calls(rng, family, kind):
    (window, width), channels = LAYERS[family], 8 if family == "thin" else 64
    x = normal(rng, (3, 37, 1536 // channels * (1 + 7 * (family == "thin")), channels), "bfloat16")
    w = normal(rng, (window, window, width, channels)) / (window * width**0.5)
    p = normal(rng, (2, channels))
    layer = linen.BatchNorm(False) if kind == "batch" else linen.GroupNorm(4)

    def block(x, w, p):
        def convolve(x):
            return lax.conv_general_dilated(
                x,
                w.astype(x.dtype),
                (1, 1),
                "SAME",
                None,
                None,
                channels_last(2),
                channels // width,
            )

        def norm(x):
            variables = {"params": {"scale": p[0], "bias": p[1]}}
            return layer.clone(dtype=x.dtype).apply(variables, x, mutable="batch_stats")[0]

        y = jax.nn.relu(norm(convolve(jax.nn.silu(norm(convolve(x))))) + x)
        return convolve(y) + y

    with on_cpu():
        expected = jax.jit(with_gradients(block))(np.float32(x), w, p)
        plain = jax.jit(with_gradients(block))(x, w, p)
    with jax.default_matmul_precision(None), jcc.options(autotune=False):
        got = run(with_gradients(accelerate(block)), x, w, p)
        step = jax.grad(loss(accelerate(block)), 1)
        report, program = explain(step, x, w, p), lower_for_cuda(step, x, w, p)
    for ours, theirs, want in zip(*map(jax.tree.leaves, (got, plain, expected)), strict=True):
        errors = [np.linalg.norm(np.float32(a) - want) for a in (ours, theirs)]
        # XLA leaves out the last rounding of a gradient that is then widened, and we do not.
        assert errors[0] <= 1.2 * errors[1] + 2**-9 * np.linalg.norm(want)
    # No convolution runs twice, and each norm has its two sums once.
    assert program.count("@jax_cudnn_conv(") == len(report) == 8
    assert [program.count(f'tally = "{name}"') for name in ("moments", "gradient")] == [2, 2]
    if (kind, family) == ("batch", "narrow"):
        assert all("its moments in the call of" in found.how for found in report.neighbours)
    elif kind == "batch" or width >= 64:
        assert "norm_sums" not in program
        assert all(found.how.count("in the call of") == 2 for found in report.neighbours)


@pytest.mark.usefixtures("forced")
@grid(
    dtype=["float32", "bfloat16", "float16"],
    name=["linen batch", "keras-like batch", "linen group", "tokens group"],
)
def test_hard_inputs_are_no_worse_than_in_the_users_own_formula(rng, name, dtype):
    """Over many draws, as in a single one either side's few roundings may happen to cancel."""

    def norm(x, p):
        return NORMS[name](x.astype(p.dtype), p)

    plain, fast = (jax.jit(with_gradients(f)) for f in (norm, accelerate(norm)))
    errors = []
    for _ in range(64):
        x = normal(rng, (1, 37, 41, 8)) + np.float32([1000, 1000, 1000, 1000, 0, 0, 0, 0])
        x[..., 4] = 3
        data = x.astype(jnp.dtype(dtype)), 1 + normal(rng, (2, 1, 1, 1, 8)) / 4
        with on_cpu(), jax.enable_x64(True):
            exact = jax.device_get(plain(*map(np.float64, data)))
        leaves = zip(*map(jax.tree.leaves, (exact, fast(*data), plain(*data))), strict=True)
        errors.append(
            [[np.linalg.norm(np.float64(a) - want) for a in got] for want, *got in leaves]
        )
    ours, theirs = np.linalg.norm(errors, axis=0).T
    np.testing.assert_array_less(ours, 1.2 * theirs)


@pytest.mark.usefixtures("forced")
def test_a_groups_mean_is_rounded_once(rng):
    """The mean of each channel is exact in float32 here, and their sum is not."""

    def norm(x):
        groups = x.astype("float32").reshape(len(x), -1, 2, 16)
        mean = groups.mean((1, 3), keepdims=True)
        return (groups - mean) / groups.std((1, 3), keepdims=True), mean

    x = (normal(rng, (16, 64, 64, 32)) + 1000).astype("float16")
    exact = np.float64(x).reshape(len(x), -1, 2, 16).mean((1, 3), keepdims=True)
    np.testing.assert_array_equal(jax.jit(accelerate(norm))(x)[1], np.float32(exact))


@pytest.mark.parametrize("divisor", [30, 29])
def test_a_mean_does_not_go_by_way_of_the_sum(rng, divisor):
    def norm(x):
        mean = x.sum(SPACE, keepdims=True) / divisor
        return (x - mean) * lax.rsqrt(((x - mean) ** 2).mean(SPACE, keepdims=True)), mean

    x = normal(rng, (4, 6, 5, 8)) + 3
    assert_close(accelerate(norm)(x), norm(x))
    assert [found.kind for found in explain(accelerate(norm), x).neighbours] == ["instance norm"]
    assert (f"{divisor}.0" in str(jax.make_jaxpr(accelerate(norm))(x))) == (divisor != 30)


@pytest.mark.usefixtures("forced")
def test_a_nan_stays_in_its_group_and_results_repeat(rng):
    x, p = normal(rng, (3, 20, 21, 8)), normal(rng, (2, 1, 1, 1, 8))
    x[1, 4, 5, 6] = np.nan
    expected = np.zeros(x.shape, bool)
    expected[1, ..., 4:] = True
    fast = jax.jit(with_gradients(accelerate(NORMS["linen group"])))
    (y, (dx, _)), again = fast(x, p), fast(x, p)
    assert "norm_sums" in lower_for_cuda(fast, x, p)
    for result in y, dx:
        np.testing.assert_array_equal(np.isnan(result), expected)
    np.testing.assert_array_equal(dx, again[1][0])
    assert_close(y[0], NORMS["linen group"](x, p)[0])


def test_explain_does_not_list_a_norm_as_an_unknown_neighbour():
    key = jax.random.key(0)
    block = eqx.nn.Sequential(
        [eqx.nn.Conv2d(8, 8, 3, use_bias=False, key=key), eqx.nn.GroupNorm(2, 8)]
    )
    report = explain(accelerate(jax.vmap(block)), jnp.ones((4, 8, 12, 12)))
    assert (report[0].not_joined, [norm.taken for norm in report.neighbours]) == ((), [True])
