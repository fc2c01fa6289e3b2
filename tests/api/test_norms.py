"""`batch_norm`, `group_norm` and their layers, against NumPy and against Flax's own."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jax_cudnn_conv as jcc
import jax_cudnn_conv.linen
import jax_cudnn_conv.nnx

from ..helpers.norms import close, with_gradients
from ..helpers.support import assert_close, lower_for_cuda, normal, on_cpu, on_gpu, regions

pytestmark = pytest.mark.usefixtures("exact", "through_the_pass")


def by_formula(x, scale, bias, residual, groups, activation):
    """Channels last. Without groups, it is batch norm."""
    split = x.reshape(len(x), -1, groups or x.shape[-1], x.shape[-1] // (groups or x.shape[-1]))
    axes = (1, 3) if groups else (0, 1, 3)
    y = (split - split.mean(axes, keepdims=True)) / jnp.sqrt(split.var(axes, keepdims=True) + 1e-5)
    with jax.numpy_rank_promotion("allow"):
        return activation(y.reshape(x.shape) * scale + bias + residual)


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(
    ("shape", "groups", "layout", "activation", "dtype"),
    [
        ((33, 12), None, "NHWC", jax.nn.relu, "float32"),
        ((3, 50, 12), 4, "ncl", jax.nn.silu, "float32"),
        ((2, 9, 11, 16), None, "NCHW", jax.nn.leaky_relu, "bfloat16"),
        ((1, 9, 11, 16), 16, "NHWC", jnp.sin, "float16"),
        ((2, 4, 5, 6, 6), 1, "NHWC", jax.nn.relu6, "float32"),
    ],
)
def test_the_functions(rng, shape, groups, layout, activation, dtype):
    data = normal(rng, shape, dtype), normal(rng, shape, dtype), *normal(rng, (2, shape[-1]))
    axis = -1 if layout == "NHWC" else 1

    def ours(x, residual, scale, bias):
        x, residual = (jnp.moveaxis(a, -1, axis) for a in (x, residual))
        named = {"activation": activation, "residual": residual, "layout": layout}
        if groups:
            return jnp.moveaxis(jcc.group_norm(x, scale, bias, groups=groups, **named), axis, -1)
        return jnp.moveaxis(jcc.batch_norm(x, scale, bias, **named)[0], axis, -1)

    with on_cpu():
        reference = lambda x, r, s, b: by_formula(x, s, b, r, groups, activation)  # noqa: E731
        expected = jax.jit(with_gradients(reference))(*map(np.float32, data))
    got = jax.jit(with_gradients(ours))(*data)
    assert [a.dtype for a in jax.tree.leaves(got)] == [data[0].dtype, *(a.dtype for a in data)]
    close(got, expected, bound := 1e-4 if dtype == "float32" else 4 * float(jnp.finfo(dtype).eps))
    found = regions(jax.grad(lambda *a: ours(*a).sum()), *data)
    calls = sum(region[-1] in ("sum", "moments") for region in found)
    assert calls == 2 if layout == "NHWC" else calls
    with jcc.options(norms=False):
        assert "norm_sums" not in lower_for_cuda(ours, *data)
        close(jax.jit(ours)(*data), expected[0], bound)


def test_batch_norm_returns_its_statistics_and_takes_them_back(rng):
    x = 3 * normal(rng, (4, 2, 5, 6)) + 7
    y, mean, variance = jcc.batch_norm(x)
    assert_close((mean, variance), (x.mean((0, 1, 2)), x.var((0, 1, 2))))
    assert_close(jcc.batch_norm(x[:1], mean=mean, variance=variance)[0], y[:1])
    pooled = jax.vmap(
        partial(jcc.batch_norm, axis_name="all"), out_axes=(0, None, None), axis_name="all"
    )
    assert_close(pooled(x), (y, mean, variance))


def test_in_inference_it_joins_the_layer_before(rng):
    def block(x, w, mean):
        return jcc.batch_norm(
            jcc.cudnn_conv2d(x, w), mean=mean, variance=mean**2, activation="relu"
        )[0]

    (entry,) = jcc.explain(
        jcc.accelerate(block),
        *(normal(rng, s, "bfloat16") for s in ((1, 5, 5, 8), (3, 3, 8, 8), (8,))),
    )
    assert (entry.epilogue, entry.taken_in) == ("sub, mul, relu", ())


X = np.ones((2, 5, 6), "float32")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(jcc.batch_norm, X[0, 0]), "a batch and a channel axis"),
        (partial(jcc.batch_norm, X.astype(int)), "must be floating-point"),
        (partial(jcc.batch_norm, X, X[0, 0], layout="NCHW"), r"scale must have shape \(5,\)"),
        (partial(jcc.batch_norm, X, mean=X[0, 0]), "both mean and variance"),
        (partial(jcc.batch_norm, X, epsilon=-1), "epsilon must be a number"),
        (partial(jcc.batch_norm, X, epsilon=np.float32(-1)), "epsilon must be a number"),
        (partial(jcc.batch_norm, X, epsilon=np.array(np.nan)), "epsilon must be a number"),
        (partial(jcc.batch_norm, X, layout="HWCN"), "layout must be"),
        (partial(jcc.group_norm, X), "divides the 6 channels"),
        (partial(jcc.group_norm, X, groups=2, residual=X[0]), "residual must have x's shape"),
        (partial(jcc.group_norm, X, groups=2, residual=X.astype("float16")), "residual is float16"),
        (partial(jcc.group_norm, X, groups=2, activation="rellu"), "activation must be"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


LAYERS = [
    ("BatchNorm", {"use_running_average": False, "momentum": 0.7}),
    ("BatchNorm", {"use_running_average": False, "use_scale": False, "epsilon": 0.1}),
    ("BatchNorm", {"use_running_average": True}),
    ("GroupNorm", {"num_groups": 2}),
    ("GroupNorm", {"num_groups": None, "group_size": 2, "use_bias": False}),
]


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(("kind", "fields"), LAYERS)
def test_a_linen_layer_is_flaxs(rng, kind, fields):
    class Model(linen.Module):
        is_ours: bool

        @linen.compact
        def __call__(self, x):
            if self.is_ours:
                return getattr(jcc.linen, kind)(**fields, activation="relu")(x, residual=x)
            return jax.nn.relu(getattr(linen, kind)(**fields)(x) + x)

    x = normal(rng, (3, 5, 4, 8))
    ours, flaxs = (Model(flag).init(jax.random.key(0), x) for flag in (True, False))
    jax.tree.map(np.testing.assert_array_equal, ours, flaxs)
    variables = jax.tree.map(lambda a: a + np.abs(normal(rng, a.shape)), flaxs)

    def step(flag, variables):
        y, state = Model(flag).apply(variables, x, mutable="batch_stats")
        return jnp.sin(y).sum(), (y, state)

    got, want = (
        jax.jit(jax.grad(partial(step, flag), has_aux=True))(variables) for flag in (True, False)
    )
    assert_close(got, want, "float16")
    found = jcc.explain(partial(step, True), variables).neighbours
    assert [norm.taken for norm in found] == ([] if fields.get("use_running_average") else [True])


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(("kind", "fields"), LAYERS)
def test_an_nnx_layer_is_flaxs(rng, kind, fields):
    x = normal(rng, (3, 5, 4, 8))
    ours = getattr(jcc.nnx, kind)(8, **fields, activation="relu", rngs=nnx.Rngs(0))
    flaxs = getattr(nnx, kind)(8, **fields, rngs=nnx.Rngs(0))
    got = nnx.jit(nnx.value_and_grad(lambda m: jnp.sin(m(x, residual=x)).sum()))(ours)
    want = nnx.jit(nnx.value_and_grad(lambda m: jnp.sin(jax.nn.relu(m(x) + x)).sum()))(flaxs)
    assert_close((got, nnx.state(ours)), (want, nnx.state(flaxs)), "float16")
    assert len(jcc.explain(ours, x).neighbours) == (not fields.get("use_running_average"))


class Tiny(linen.Module):
    """A ResNet, or with `is_diffusion` a denoiser that is told the level of its noise."""

    is_diffusion: bool

    @linen.compact
    def __call__(self, x, level):
        def normalised(x):
            if self.is_diffusion:
                return linen.GroupNorm(4)(x + linen.Dense(16)(level)[:, None, None])
            return linen.BatchNorm(False)(x)

        y = linen.Conv(16, (3, 3))(x)
        inner = linen.Conv(16, (3, 3))(
            (jax.nn.silu if self.is_diffusion else jax.nn.relu)(normalised(y))
        )
        return linen.Conv(x.shape[-1], (1, 1))(jax.nn.relu(normalised(inner) + y))


@pytest.mark.parametrize("is_diffusion", [False, True])
def test_a_model_trains_to_the_same_loss_as_in_plain_flax(rng, is_diffusion):
    size = 32 if on_gpu() else 6  # There, large enough for our kernels.
    clean = np.sin(np.cumsum(normal(rng, (300, 4, size, size, 2)), 2) / 2)
    level = np.abs(normal(rng, (300, 4, 1)))
    noisy = clean + level[..., None, None] * normal(rng, clean.shape)
    model, optimiser = Tiny(is_diffusion), optax.adam(3e-3)
    with on_cpu():
        variables = jax.device_get(jax.jit(model.init)(jax.random.key(0), noisy[0], level[0]))

    def train(apply):
        def step(state, batch):
            def loss(params):
                y, _ = apply(variables | {"params": params}, *batch[1:], mutable="batch_stats")
                return jnp.mean((y - batch[0]) ** 2)

            value, gradients = jax.value_and_grad(loss)(state[0])
            updates, inner = optimiser.update(gradients, state[1])
            return (optax.apply_updates(state[0], updates), inner), value

        start = variables["params"], optimiser.init(variables["params"])
        return np.asarray(jax.jit(lambda: jax.lax.scan(step, start, (clean, noisy, level))[1])())

    with on_cpu():
        expected = train(model.apply)
    fast = jcc.accelerate(model.apply)
    losses, report = train(fast), jcc.explain(fast, variables, noisy[0], level[0], mutable=True)
    assert [("by XLA" in norm.how) for norm in report.neighbours] == [not on_gpu()] * 2
    assert expected[-50:].mean() < 0.6 * expected[:10].mean()
    np.testing.assert_allclose(losses[-50:].mean(), expected[-50:].mean(), rtol=0.01)
