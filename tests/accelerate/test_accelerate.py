"""`accelerate` against the same function without it, which runs on the CPU."""

import re
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_cudnn_conv as jcc
from jax_cudnn_conv import accelerate

from ..helpers.random_cases import random_case
from ..helpers.reference import Conv
from ..helpers.support import (
    assert_close,
    lower_for_cuda,
    normal,
    on_cpu,
    passes_in,
    run,
)
from ..helpers.sweeps import grid, seeds

pytestmark = pytest.mark.usefixtures("exact")

LAYOUT = ("NHWC", "HWIO", "NHWC")


def conv(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=LAYOUT)


@pytest.fixture
def data(rng):
    return normal(rng, (4, 6, 7, 4)), normal(rng, (3, 2, 4, 4)) / 5


def check(fn, *args, transform=lambda f: f):
    """Returns the passes, none of which is left to lax."""
    with on_cpu():
        reference = jax.jit(transform(fn))(*args)
    fast = transform(accelerate(fn))
    report = jcc.explain(fast, *args)
    assert report
    assert "lax" not in [entry.pass_ for entry in report]
    assert_close(jax.jit(fast)(*args), reference)
    return report


def gradient(fn):
    """Returns the result too, since the loss's terms can cancel down to their roundings."""

    def loss(*args):
        y = fn(*args)
        return jnp.sum(jnp.sin(y)), y

    return jax.grad(loss, (0, 1), has_aux=True)


@jax.custom_jvp
def with_jvp(x, w):
    return conv(x, w)


# Not the true derivatives, so that a lost rule shows.
with_jvp.defjvp(lambda p, t: (with_jvp(*p), 2 * conv(t[0], p[1]) + conv(p[0], t[1])))


@jax.custom_vjp
def with_vjp(x, w):
    return conv(x, w)


with_vjp.defvjp(lambda x, w: (conv(x, w), (x, w)), lambda xw, g: jax.vjp(conv, *xw)[1](3 * g))


@jax.custom_vjp
def convolves_backwards_only(x, w):
    return x


convolves_backwards_only.defvjp(lambda x, w: (x, w), lambda w, g: (conv(g, w), None))

NESTED = {
    "jit": jax.jit(lambda x, w: jax.jit(conv)(x, w) * np.float32([[[[1, 2, 3, 4]]]])),
    "scan": lambda x, w: lax.scan(lambda c, k: (conv(c, k * w), None), x, jnp.arange(1.0, 3))[0],
    "cond": lambda x, w: lax.cond(x.sum() > 0, conv, lambda x, w: -conv(x, w), x, w),
    "switch": lambda x, w: lax.switch(1, [lambda: x, lambda: conv(x, w)]),
    "checkpoint": jax.checkpoint(lambda x, w: jnp.sin(conv(x, w))),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "custom_vjp in scan in jit": jax.jit(
        lambda x, w: lax.fori_loop(0, 2, lambda _, c: with_vjp(c, w), x)
    ),
    "linear solve": lambda x, w: lax.custom_linear_solve(
        lambda v: v + conv(v, w) / 9, x, lambda f, b: 2 * b - f(b), lambda f, b: 2 * b - f(b)
    ),
}


@grid(side=["forward", "under grad", "around grad", "under vmap"], name=NESTED)
def test_it_reaches_inside(data, name, side):
    fn, (x, w) = NESTED[name], data
    if side == "under vmap":
        check(fn, np.stack([x, -x]), w, transform=partial(jax.vmap, in_axes=(0, None)))
    elif side == "under grad":
        check(fn, x, w, transform=gradient)
    else:
        check(gradient(fn) if side == "around grad" else fn, x, w)


def test_while(data):
    def loop(x, w):
        small = lambda c: (c[0] < 3) & (conv(c[1], w).sum() < 1e9)  # noqa: E731
        return lax.while_loop(small, lambda c: (c[0] + 1, conv(c[1], w)), (0, x))[1]

    assert len(check(loop, *data)) == 2
    check(loop, *data, transform=lambda f: lambda *a: jax.jvp(f, a, a))


def test_rules_of_custom_derivatives(data):
    check(convolves_backwards_only, *data, transform=gradient)
    check(with_jvp, *data, transform=lambda f: lambda *a: jax.jvp(gradient(f), a, a))
    check(with_vjp, *data, transform=lambda f: gradient(lambda *a: gradient(f)(*a)[1][1]))

    @jax.custom_vjp
    def with_integers(x, w, n):
        return conv(x, w), n, 2 * x

    with_integers.defvjp(
        lambda *a: (with_integers(*a), a[1]), lambda w, g: (conv(g[0], w), w, None)
    )
    check(lambda x, w: with_integers(x, w, 3)[0], *data, transform=gradient)


def test_rules_keep_the_options_of_their_forward_pass(data):
    def forward(x, w):
        with jcc.options(autotune=False):
            return accelerate(with_vjp)(x, w)

    program = lower_for_cuda(gradient(forward), *data)
    assert re.findall(r"autotune = (\d)", program) == ["0"] * 3


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(data, axis_type, check_vma):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu")[:4])
    specs = (P("data"), P())

    @partial(jax.shard_map, in_specs=specs, out_specs=P("data"), check_vma=check_vma)
    def fn(x, w):
        return jax.jit(lambda: jax.nn.elu(conv(x, w) + w[:1, :1, :1] + x))()

    with jax.set_mesh(mesh):
        placed = jax.device_put(data, specs)
        assert check(fn, *placed)[0].epilogue == "bias, residual, elu"
        check(fn, *placed, transform=gradient)
        check(gradient(fn), *placed)


def test_a_batch_on_an_explicit_axis_stays_there(data):
    def block(x, w):
        return jax.nn.relu(conv(x, w) + x)

    with on_cpu():
        reference = gradient(block)(*data)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=jax.devices("cpu")[:4])):
        placed = jax.device_put(data, (P("data"), P()))
        assert jax.typeof(jax.jit(accelerate(block))(*placed)).sharding.spec[0] == "data"
        assert_close(jax.jit(gradient(accelerate(block)))(*placed), reference)


@pytest.mark.parametrize("seed", seeds(8, 100))
def test_laxs_gradients_are_recognised(seed):
    rng = np.random.default_rng([7, seed])
    case = random_case(rng)
    spatial = "DHW"[3 - case.rank :]
    layouts = [(f"N{spatial}C", f"{spatial}IO"), (f"NC{spatial}", f"OI{spatial}")]
    activations, kernel = layouts[seed % 2]
    orders = [
        [a.index(axis) for axis in b] for a, b in zip(layouts[0], layouts[seed % 2], strict=True)
    ]
    x, w = (
        normal(rng, s).transpose(order) for s, order in zip((case.x, case.w), orders, strict=True)
    )
    geometry = (case.strides, case.padding, case.spread, case.dilation)

    def layer(x, w):
        layout = (activations, kernel, activations)
        return lax.conv_general_dilated(x, w, *geometry, layout, case.groups)

    def passes(x, w):
        y, pullback = jax.vjp(layer, x, w)
        return y, pullback(y)

    with on_cpu():
        reference = passes(x, w)
    assert_close(run(accelerate(passes), x, w), reference)
    if max(case.spread) == 1:
        report = jcc.explain(accelerate(passes), x, w)
        assert sorted(entry.pass_ for entry in report) == ["dgrad", "fprop", "wgrad"]
        assert len({re.split(" stride| dil| low", entry.shapes)[0] for entry in report}) == 1


def test_the_gradients_of_a_transposed_layer_multiply_no_zeros(data):
    up = gradient(lambda x, w: lax.conv_transpose(x, w, (2, 3), "SAME"))
    report = check(up, *data)
    assert sorted(entry.pass_ for entry in report) == ["dgrad", "fprop", "wgrad"]
    assert len({entry.shapes for entry in report}) == 1


@grid(axes=[(0, None), (None, 0), (0, 0)], groups=[1, 2])
def test_around_vmap_and_grad(rng, axes, groups):
    shapes = ((2, 6, 7, 4), (3, 2, 4 // groups, 6))
    x, w = (normal(rng, (3,) * (axis == 0) + s) for s, axis in zip(shapes, axes, strict=True))

    def layer(x, w):
        return lax.conv_general_dilated(x, w, (2, 1), "SAME", None, None, LAYOUT, groups)

    for fn in (jax.vmap(gradient(layer), axes), gradient(jax.vmap(layer, axes))):
        assert sorted(entry.pass_ for entry in check(fn, x, w)) == ["dgrad", "fprop", "wgrad"]


def test_members_of_an_inner_vmap_are_never_merged():
    x, w = (jax.ShapeDtypeStruct(s, "bfloat16") for s in ((32, 64, 56, 56, 4), (32, 3, 3, 4, 4)))
    passes = passes_in(accelerate(gradient(jax.vmap(conv))), x, w)
    assert [problem.members for _, problem in passes] == [32] * 3


@jax.custom_jvp
def relu(z):
    return jnp.maximum(z, 0)


relu.defjvp(lambda p, t: (relu(*p), t[0]))


@pytest.mark.parametrize(
    ("after", "joined"),
    [
        (lambda y, x, b: (jax.nn.relu(y + b), y), ["bias, relu"]),
        (lambda y, x, b: (lambda z: (z, jax.nn.silu(z)))(y + b), ["bias, silu"]),
        (lambda y, x, b: (lambda z: z * jax.nn.sigmoid(z))(y + b), ["bias, logistic, mul"]),
        (lambda y, x, b: jax.nn.relu(y + b) + x, ["bias, relu, residual"]),
        (lambda y, x, b: relu(y + b), ["bias, max"]),
        (lambda y, x, b: jax.nn.leaky_relu(y + b, b.sum()), ["bias, leaky_relu"]),
        (lambda y, x, b: y + y, ["add"]),
        (lambda y, x, b: y + b.reshape(4, 1, 1, 1), ["bias for each example"]),
        (
            lambda y, x, b: y + jnp.broadcast_to(b.reshape(4, 1, 1, 1), y.shape),
            ["bias for each example"],
        ),
        (lambda y, x, b: y + jnp.broadcast_to(b.ravel(), y.shape), ["bias"]),
        (lambda y, x, b: y.reshape(4, 6, 4, 7) + b.reshape(1, 1, 4, 1), ["residual"]),
        (lambda y, x, b: y.swapaxes(0, 3) + b, ["bias for each example"]),
        (lambda y, x, b: (y + x).swapaxes(0, 3) + b.reshape(4, 1, 1, 1), ["residual, bias"]),
        (
            lambda y, x, b: jnp.tanh(lax.broadcast_in_dim(y, (4, 1, 6, 7, 4), (4, 2, 3, 0))),
            ["tanh"],
        ),
        (lambda y, x, b: y[None] + jnp.stack([x, -x]), [""]),
        (lambda y, x, b: jnp.tanh(y + b + conv(x, b * b.mT)), ["bias", "residual, tanh"]),
    ],
)
def test_what_follows_a_layer_joins_it(calls, data, after, joined):
    """The channels are as many as the examples, so that a wrong axis still fits."""

    def block(x, w):
        return after(conv(x, w), x, w[:1, :1, :1])

    def loss(*args):
        return sum(jnp.mean(r**2) / 9 for r in jax.tree.leaves(block(*args)))

    with jcc.options(fallback="error"):
        assert [entry.epilogue for entry in check(block, *data)] == joined
        check(loss, *data, transform=gradient)
    assert calls


def test_arguments_and_results_pass_as_they_are(data):
    x, w = data

    def fn(tree, count, *, mode, post):
        y = tree["x"]
        for _ in range(count if mode == "deep" else 1):
            y = conv(y, tree["w"][0])
        return {"y": post(y), "mode": mode, "count": count, "same": tree["x"], "nothing": None}

    arguments, keywords = ({"x": x, "w": [w]}, 2), {"mode": "deep", "post": jnp.sin}
    result = accelerate(fn)(*arguments, **keywords)
    assert_close(result.pop("y"), fn(*arguments, **keywords)["y"])
    assert result.pop("same") is x
    assert result == {"mode": "deep", "count": 2, "nothing": None}
    assert accelerate(fn).__name__ == "fn"
    with pytest.raises(TypeError, match="expected a function or a callable model, got dict"):
        accelerate({})


def test_an_inner_jit_is_traced_once_and_stays_plain_for_others(data):
    inner = jax.jit(conv)

    def called_jaxpr():
        return jax.make_jaxpr(accelerate(inner))(*data).eqns[0].params["jaxpr"]

    assert called_jaxpr() is called_jaxpr()
    assert [entry.pass_ for entry in jcc.explain(inner, *data)] == ["lax"]


def test_side_effects_and_names_survive(data):
    seen = []

    def fn(x, w):
        with jax.named_scope("stem"):
            y = conv(x, w)
        jax.debug.callback(seen.append, y.size, ordered=True)
        return y

    jax.block_until_ready(jax.jit(accelerate(jax.jit(fn)))(*data))
    jax.effects_barrier()
    assert seen == [data[0].size]
    assert "stem" in jax.jit(accelerate(fn)).lower(*data).as_text(debug_info=True)


@pytest.mark.parametrize(
    ("policy", "forward_passes"),
    [
        (None, 2),
        (jax.checkpoint_policies.dots_with_no_batch_dims_saveable, 2),
        (jax.checkpoint_policies.dots_saveable, 1),
        (jcc.convs_saveable, 1),
    ],
)
def test_a_checkpoint_keeps_its_policy(data, policy, forward_passes):
    block = jax.checkpoint(lambda x, w: jnp.sin(conv(x, w) + x), policy=policy)
    report = check(block, *data, transform=gradient)
    assert [entry.pass_ for entry in report].count("fprop") == forward_passes


@pytest.mark.parametrize("hook", [None, jcc.conv_general_dilated])
def test_a_linen_model(data, hook):
    model = linen.Sequential(
        [
            linen.Conv(8, (3, 3), conv_general_dilated=hook),
            linen.relu,
            linen.ConvTranspose(4, (2, 2), 2),
        ]
    )
    x = data[0]
    with on_cpu():
        params = jax.device_get(model.init(jax.random.key(0), x))
    assert [entry.epilogue for entry in check(model.apply, params, x)] == ["bias, relu", "bias"]
    check(model.apply, params, x, transform=gradient)


def test_an_equinox_model(data):
    keys = jax.random.split(jax.random.key(0))
    layers = [eqx.nn.Conv2d(6, 8, 3, key=keys[0]), eqx.nn.ConvTranspose2d(8, 4, 2, 2, key=keys[1])]
    layers = jax.device_get(layers)

    def one(layers, x):
        return layers[1](jax.nn.elu(layers[0](x)))

    mapped = partial(jax.vmap, in_axes=(None, 0))
    for report in (
        check(mapped(one), layers, data[0]),
        check(one, layers, data[0], transform=mapped),
    ):
        assert [entry.epilogue for entry in report] == ["bias, elu", "bias"]
    check(gradient(mapped(one)), layers, data[0])


@pytest.mark.parametrize("entry", ["model", "method", "argument", "jit outside", "jit inside"])
def test_an_nnx_model_still_updates_its_state(data, entry):
    def build():
        rngs = nnx.Rngs(0)
        layers = nnx.Conv(4, 8, (3, 3), rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        return nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))

    def step(model, x):
        return model(x)

    calls = {
        "model": lambda model, x: accelerate(model)(x),
        "method": lambda model, x: accelerate(model.__call__)(x),
        "argument": accelerate(step),
        "jit outside": nnx.jit(accelerate(step)),
        "jit inside": accelerate(nnx.jit(step)),
    }
    plain, fast = build(), build()
    for _ in range(2):
        assert_close(calls[entry](fast, data[0]), plain(data[0]))
    assert_close(nnx.state(fast, nnx.BatchStat), nnx.state(plain, nnx.BatchStat))
    assert np.any(fast.layers[1].mean[...])


@pytest.mark.parametrize(
    "permute",
    [
        lambda y: lax.broadcast_in_dim(y, (1, *y.shape), (1, 3, 2, 4)),
        lambda y: lax.reshape(y, (1, *y.shape), (0, 2, 1, 3)),
    ],
)
def test_a_view_that_permutes_is_not_taken_for_a_reshape(rng, permute):
    case = Conv((2, 5, 5, 3), (1, 1, 3, 5))
    x, w, residual = (normal(rng, shape) for shape in (case.x, case.w, (1, *case.y)))

    def model(x, w, residual):
        y = lax.conv_general_dilated(x, w, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"))
        return permute(y) + residual

    expected = case.forward(x, w).swapaxes(1, 2) + residual
    assert_close(run(jcc.accelerate(model), x, w, residual), expected)
