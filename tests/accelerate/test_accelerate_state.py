"""What a function does besides computing, and what a model is besides a function."""

import collections
import contextlib
import copy
import dataclasses
import pickle
import re
from functools import partial
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import errors, nnx, struct
from jax import lax
from jax._src.compute_on import extend_compute_type
from jax.experimental import checkify, jet
from jax.experimental.xla_metadata import set_xla_metadata

import jax_cudnn_conv as jcc
from jax_cudnn_conv import accelerate
from jax_cudnn_conv._passes.graph import Graph

from ..helpers.support import assert_close, channels_last, lower_for_cuda, normal, on_cpu
from ..helpers.sweeps import grid

pytestmark = [pytest.mark.usefixtures("exact"), pytest.mark.jax_range]

X = normal(np.random.default_rng(0), (2, 6, 6, 4))
W = normal(np.random.default_rng(1), (3, 3, 4, 4)) / 6


def conv(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=channels_last(2))


def block(x, w):
    return jnp.tanh(conv(x, w) + w[:1, :1, :1] + x)


def is_accelerated(fn, *args):
    report = jcc.explain(fn, *args)
    return bool(report) and all(entry.pass_ != "lax" for entry in report)


def equinox_model():
    first, second = jax.random.split(jax.random.key(0))
    layers = eqx.nn.Conv2d(6, 5, 3, key=first), eqx.nn.Conv2d(5, 2, 1, key=second)
    return eqx.nn.Sequential([layers[0], eqx.nn.Lambda(jax.nn.relu), layers[1]])


def test_an_equinox_module_trains_as_the_plain_one():
    optimizer = optax.adam(0.1)

    @eqx.filter_jit
    def step(model, state):
        gradient = eqx.filter_grad(lambda model: jnp.mean(jax.vmap(model)(X) ** 2))(model)
        updates, state = optimizer.update(gradient, state)
        return eqx.apply_updates(model, updates), state

    def train(model):
        state = optimizer.init(eqx.filter(model, eqx.is_array))
        return step(*step(model, state))[0]

    fast, plain = train(accelerate(equinox_model())), train(equinox_model())
    assert is_accelerated(fast, X[0])
    assert_close(*(eqx.filter(model, eqx.is_array) for model in (fast, plain)), "tf32")
    assert not np.allclose(fast.layers[0].weight, equinox_model().layers[0].weight)


def test_an_equinox_module_is_saved_edited_and_jitted_as_the_plain_one(tmp_path):
    plain = equinox_model()
    fast = accelerate(plain)
    assert isinstance(fast, eqx.nn.Sequential)
    assert accelerate(fast) is fast
    eqx.tree_serialise_leaves(tmp_path / "model", fast)
    assert eqx.tree_equal(eqx.tree_deserialise_leaves(tmp_path / "model", plain), plain)
    assert_close(jax.jit(fast)(X[0]), plain(X[0]))
    without_bias = eqx.tree_at(lambda model: model.layers[2].bias, fast, jnp.zeros((2, 1, 1)))
    assert_close(without_bias(X[0]), plain(X[0]) - plain.layers[2].bias)

    dropping = accelerate(eqx.nn.Sequential([plain.layers[0], eqx.nn.Dropout(0.9)]))
    restored = pickle.loads(pickle.dumps(eqx.nn.inference_mode(dropping)))
    assert is_accelerated(restored, X[0])
    assert_close(restored(X[0]), plain.layers[0](X[0]))


class Scaled(struct.PyTreeNode):
    w: jax.Array

    def __call__(self, x):
        return conv(x, self.w)


@pytest.mark.parametrize(
    "make",
    [
        Scaled,
        lambda w: jax.tree_util.Partial(conv, w=w),
        lambda w: eqx.Partial(conv, w=w),
        lambda w: eqx.filter_jit(eqx.Partial(conv, w=w)),
    ],
)
def test_any_callable_pytree_keeps_its_leaves(make):
    gradient = eqx.filter_grad(lambda model: jnp.sum(model(X) ** 2))
    model = make(jnp.asarray(W))
    assert is_accelerated(accelerate(model), X)
    assert len(jax.tree.leaves(gradient(accelerate(model)))) == 1
    assert_close(gradient(accelerate(model)), gradient(model))


class Block(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(4, 4, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.calls, self.cache = 0, nnx.data(None)

    def __call__(self, x):
        return self.norm(self.conv(x))


class Parent(nnx.Module):
    def __init__(self, wrap):
        self.block = wrap(Block())

    def __call__(self, x):
        return jnp.sin(self.block(x))


def test_an_nnx_submodule_trains_and_evaluates_as_the_plain_one():
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(X) * X))(model))

    fast, plain = Parent(accelerate), Parent(lambda model: model)
    for model in fast, plain:
        optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
        step(model, optimizer)
        step(model, optimizer)
        model.eval()
    assert is_accelerated(fast, X)
    assert jax.tree.structure(nnx.state(fast)) == jax.tree.structure(nnx.state(plain))
    assert_close(nnx.state(fast), nnx.state(plain))
    assert not np.allclose(fast.block.conv.kernel[...], Block().conv.kernel[...])
    assert_close(fast(X), plain(X))


def test_an_nnx_module_and_its_accelerated_form_are_one_model():
    plain = Block()
    fast = accelerate(plain)
    plain.eval()
    plain.conv.kernel[...] *= 2
    assert_close(jax.jit(fast)(X), plain(X))
    for other in nnx.clone(fast), copy.deepcopy(fast), nnx.merge(*nnx.split(fast)):
        assert is_accelerated(other, X)
        assert_close(other(X), plain(X))
    fast.train()
    fast(X)
    assert plain.norm.mean[...].any()


def count(model, x):
    model.calls += 1
    return model(x)


def evaluate(model, x):
    model.eval()
    return model(x)


def remember(model, x):
    model.cache = model(x)
    return model.cache


def sow(model, x):
    model.sow(nnx.Intermediate, "seen", y := model(x))
    return y


def forget(model, x):
    del model.norm
    return model.conv(x)


@pytest.mark.parametrize("step", [count, evaluate, remember, sow, forget])
@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_nnx_objects_change_as_under_nnx_jit(step, bound):
    ours, theirs = Block(), Block()
    kernel = ours.conv.kernel
    y = accelerate(partial(step, ours))(X) if bound else accelerate(step)(x=X, model=ours)
    assert_close(y, nnx.jit(step)(theirs, X))
    assert nnx.graphdef(ours) != nnx.graphdef(Block())
    assert sorted(vars(ours)) == sorted(vars(theirs))
    assert ours.calls == theirs.calls
    assert_close(nnx.state(ours), nnx.state(theirs))
    assert_close(step(ours, X) if step is not forget else y, y)
    assert ours.conv.kernel is kernel


def test_nnx_objects_in_a_result_keep_their_identity():
    model = Block()
    same, part, new = accelerate(lambda m: (m, m.conv, nnx.Param(m(X))))(model)
    assert same is model
    assert part is model.conv
    new[...] += 1
    assert_close(new[...], Block()(X) + 1)
    model.eval()
    assert_close(jax.jit(lambda x: accelerate(lambda m: (m, m(x)))(model)[1])(X), model(X))


@pytest.mark.parametrize("step", [Block.__call__, evaluate])
def test_a_model_that_jit_has_closed_over_cannot_change_and_stays_whole(step):
    model = Block()
    with pytest.raises(errors.TraceContextError):
        jax.jit(partial(accelerate(step), model))(X)
    assert_close(model(X), Block()(X))


@dataclasses.dataclass(frozen=True)
class Output:
    y: object


@dataclasses.dataclass(slots=True)
class Slotted:
    y: object


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (Output, lambda result: result.y),
        (lambda y: [Slotted({"a": (1, y)})], lambda result: result[0].y["a"][1]),
        (lambda y: collections.deque([y]), lambda result: result[0]),
        (lambda y: partial(jnp.add, y), lambda result: result(0)),
        (lambda y: lambda: y, lambda result: result()),
    ],
)
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
def test_a_value_in_any_object_is_a_real_one(wrap, unwrap, outer):
    y = outer(lambda x: unwrap(accelerate(lambda x: wrap(block(x, W)))(x)))(X)
    assert_close(y, block(X, W))


def test_values_left_in_arguments_and_closures_are_real_ones():
    seen, cache = [], {}

    def function(x, cache):
        seen.append(z := conv(x, W))
        cache["y"] = jax.nn.relu(z)

    accelerate(function)(X, cache)
    assert_close((seen, cache), ([conv(X, W)], {"y": np.maximum(conv(X, W), 0)}))


def test_constants_come_back_as_what_they_were():
    def function():
        return jnp.asarray(2.0), jnp.asarray(W), jnp.zeros((), "int8"), W, 3

    for got, want in zip(accelerate(function)(), function(), strict=True):
        assert type(got) is type(want)
        assert jax.typeof(got) == jax.typeof(want)
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("around", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("inside", [lambda f: f, jax.jit])
def test_options_set_inside_hold_there_alone_and_for_gradients(around, inside):
    @around
    def loss(x, w):
        with jcc.options(workspace_limit=1000):
            y = inside(conv)(x, w)
        return jnp.sum(inside(conv)(y[:1], w) ** 2)

    jax.make_jaxpr(loss)(X, W)  # JAX's caches are warm before `accelerate` comes.
    for fn in jax.grad(accelerate(loss), 1), accelerate(jax.grad(loss, 1)):
        calls = re.findall(r"workspace_bytes = (\d+).*?x = dense<\[(\d)", lower_for_cuda(fn, X, W))
        assert sorted((size == "1000", batch) for size, batch in calls) == [
            *[(False, "1")] * 3,
            *[(True, "2")] * 2,
        ]


def test_an_options_block_shows_in_no_name():
    def function(x):
        with jax.named_scope("stem"), jcc.options(autotune=False):
            return jnp.sin(x)

    assert "/stem/sin" in jax.jit(function).lower(X).as_text(debug_info=True)


@pytest.mark.parametrize(
    "way",
    [
        lambda f: partial(
            f, lambda x, w: jcc.cudnn_conv2d(x, w, w[0, 0, 0], residual=x, activation="tanh")
        ),
        lambda f: partial(f, accelerate(block)),
        lambda f: accelerate(partial(f, block)),
        lambda f: accelerate(partial(f, jax.jit(block))),
    ],
)
@pytest.mark.filterwarnings("error")
def test_x64_in_a_block(way):
    """The difference is beneath float32's resolution."""

    def function(layer, x, w):
        with jax.enable_x64(True):
            x, w = x.astype("float64"), w.astype("float64")
            return (1e9 * (layer(x + 1e-9, w) - layer(x, w))).astype("float32")

    with on_cpu():
        expected = jax.jit(partial(function, block))(X, W)
    assert np.abs(expected).mean() > 0.1
    for outer in (lambda f: f), jax.jit:
        assert_close(outer(way(function))(X, W), expected)


def test_compiler_options_reach_the_compiler():
    def function(options):
        jitted = jax.jit(block, compiler_options=options)
        return accelerate(lambda x, w: 2 * jitted(x, w))(X, W)

    assert_close(function({"xla_embed_ir_in_executable": True}), 2 * block(X, W))
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        function({"no_such_option": True})


@pytest.mark.parametrize(
    ("context", "epilogue"),
    [
        (contextlib.nullcontext, "bias, relu"),
        (partial(set_xla_metadata, stage="first"), ""),
        (partial(extend_compute_type, "device_host"), ""),
    ],
)
def test_a_jit_is_opened_only_if_its_context_asks_for_nothing(context, epilogue):
    def function(x, w):
        with context():
            y = jax.jit(conv)(x, w)
        return jax.nn.relu(y + w[:1, :1, :1])

    assert [entry.epilogue for entry in jcc.explain(accelerate(function), X, W)] == [epilogue]


@grid(dtype=["float16", "bfloat16", "float32"], entry=["accelerate", "function"])
def test_the_slope_of_leaky_relu_where_its_result_is_zero(dtype, entry):
    least = float(jnp.finfo(dtype).tiny) * (1 / 64 if dtype == "float16" else 2)
    x = np.resize(np.array([-least, least, 0, -1]), (1, 4, 4, 8)).astype(jnp.dtype(dtype))
    w = np.eye(8, dtype=x.dtype)[None, None]
    layers = {
        "accelerate": accelerate(lambda x: jax.nn.leaky_relu(conv(x, w))),
        "function": lambda x: jcc.cudnn_conv2d(x, w, activation="leaky_relu"),
    }
    gradient = jax.jit(jax.grad(lambda x: layers[entry](x).sum()))(x)
    assert_close(gradient, np.resize([0.01, 1, 1, 0.01], x.shape))


@pytest.mark.parametrize("layer", [conv, lambda x, w: jax.nn.relu(conv(x, w))])
def test_checkify_sees_a_nan_that_a_convolution_makes(layer):
    checked = checkify.checkify(accelerate(layer), checkify.float_checks)
    assert checked(X, W)[0].get() is None
    assert "nan generated by primitive: conv_general_dilated" in checked(X * np.inf, W)[0].get()


@pytest.mark.parametrize("layer", [conv, block, jax.grad(lambda x, w: jnp.sum(conv(x, w) ** 2), 1)])
def test_taylor_mode(layer):
    series = [(X / 2, -X / 3, X), (W, W / 2, -W)]
    with on_cpu():
        expected = jax.jit(lambda: jet.jet(layer, (X, W), series))()
    assert_close(jax.jit(lambda: jet.jet(accelerate(layer), (X, W), series))(), expected)


def doubling(y, length):
    return jax.jit(lambda y: repeated(lambda y: y * y + y, y, length))(y)


def repeated(step, y, length):
    for _ in range(length):
        y = step(y)
    return y


@pytest.mark.parametrize(
    "tail",
    [
        doubling,
        partial(repeated, lambda y: y.swapaxes(1, 2)),
        lambda y, length: y * repeated(jnp.copy, jnp.float32(2), length),
    ],
)
def test_the_work_of_lowering_is_linear_and_needs_no_deep_stack(tail):
    """Counted in the nodes that all stages make."""
    with mock.patch.object(Graph, "add", autospec=True, side_effect=Graph.add) as add:
        program = lower_for_cuda(accelerate(lambda x, w: tail(conv(x, w), 1200)), X, W)
    assert "@jax_cudnn_conv(" in program
    assert add.call_count < 50 * 1200


@pytest.mark.parametrize("around", [lambda f: f, jax.jit, jax.checkpoint])
def test_a_custom_vjp_inside_a_custom_jvps_rule(around):
    inner = jax.custom_vjp(conv)
    inner.defvjp(lambda *a: (conv(*a), a), lambda a, g: jax.vjp(conv, *a)[1](2 * g))
    outer = jax.custom_jvp(inner)
    outer.defjvp(lambda a, t: jax.jvp(inner, a, t))

    def loss(x, w):
        return jnp.sin(around(outer)(x, w)).sum()

    fast = jax.grad(accelerate(loss), (0, 1))
    assert is_accelerated(fast, X, W)
    with on_cpu():
        assert_close(fast(X, W), jax.grad(loss, (0, 1))(X, W))
