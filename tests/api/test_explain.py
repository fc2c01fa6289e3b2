"""`explain` as a user meets it. What needs the tuner is in runtime/test_handler.py."""

import html.parser
import re
import types
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax

import jax_cudnn_conv as jcc
from jax_cudnn_conv import accelerate, cudnn_conv2d

from ..helpers.random_cases import random_case
from ..helpers.reference import Conv
from ..helpers.support import (
    channels_last,
    drop_in,
    handler_calls,
    lower_for_cuda,
    on_cpu,
    regions,
    tensors,
    three_passes,
)
from ..helpers.sweeps import seeds

pytestmark = pytest.mark.jax_range

CASE = Conv((2, 6, 7, 8), (3, 3, 8, 8))
SHAPES = [jax.ShapeDtypeStruct(shape, "float32") for shape in (CASE.x, CASE.w, CASE.y)]
X, W, B = (
    jax.ShapeDtypeStruct(s, "bfloat16") for s in ((2, 6, 6, 16), (3, 3, 16, 16), (1, 1, 1, 16))
)
conv = partial(
    lax.conv_general_dilated,
    window_strides=(1, 1),
    padding="SAME",
    dimension_numbers=channels_last(2),
)


def explain(*args, **kwargs):
    """Explains as on a machine without a GPU."""
    with on_cpu():
        return jcc.explain(*args, **kwargs)


def test_explain_says_why_xla_runs_a_convolution(rng):
    def model(x, w):
        return drop_in(CASE)(x, w), lax.conv(x, x, (1, 1), "VALID")

    report = explain(model, *tensors(rng, CASE)[:2])
    assert [(entry.pass_, entry.route) for entry in report] == [("fprop", "xla"), ("lax", "xla")]
    for text in ("x(2, 6, 7, 8) w(3, 3, 8, 8) y(2, 4, 5, 8)", "not an NVIDIA GPU", "calls lax"):
        assert text in str(report.details())


def test_explain_leaves_out_passes_whose_result_is_unused():
    gradient = jax.grad(lambda x, w: drop_in(CASE)(x, w).sum())
    assert [entry.pass_ for entry in jcc.explain(gradient, *SHAPES[:2])] == ["dgrad"]


def test_keywords_flags_and_other_objects_reach_the_function_as_they_are():
    def model(x, w, mode, scale, *, train, settings):
        assert (mode, scale, train) == ("fast", 2, False)
        return cudnn_conv2d(x, w, **settings), object()

    settings = {"strides": 2, "activation": jax.nn.relu}
    (entry,) = explain(model, X, W, "fast", 2, train=False, settings=settings)
    assert "stride=(2, 2)" in entry.shapes
    assert entry.epilogue == "relu"


def test_a_result_may_lie_in_an_object_that_is_no_pytree():
    assert len(explain(lambda x, w: types.SimpleNamespace(y=cudnn_conv2d(x, w)), X, W)) == 1


def test_numpy_integers_may_be_sizes_or_data():
    def lookup(w, labels, scale):
        return cudnn_conv2d(
            jnp.ones(X.shape, w.dtype)[labels.at[0].set(1)] * scale.astype(w.dtype), w
        )

    assert "low padding=(0, 3)" in explain(cudnn_conv2d, X, W, padding=np.array([0, 3]))[0].shapes
    assert len(explain(lookup, W, np.array([0, 1]), 0.5)) == 1
    with pytest.raises(ValueError, match="groups=3 must divide"):
        explain(cudnn_conv2d, X, W, groups=3)


def nnx_model():
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Conv(16, 8, (3, 3), rngs=rngs),
        nnx.BatchNorm(8, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
    )
    return nnx.Sequential(*layers)


def train_step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: accelerate(model)(x).sum())(model))


@pytest.mark.parametrize("way", ["model", "method", "argument", "step", "jitted step"])
def test_an_nnx_model_keeps_its_state(way):
    model = nnx_model()
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
    call = {
        "model": [accelerate(model)],
        "method": [accelerate(model).__call__],
        "argument": [accelerate(lambda model, x: model(x)), model],
        "step": [train_step, model, optimizer],
        "jitted step": [nnx.jit(train_step), model, optimizer],
    }[way]
    before = jax.tree.leaves(nnx.state((model, optimizer)))
    assert [e.pass_ for e in explain(*call, X)] == (
        ["fprop", "wgrad"] if "step" in way else ["fprop"]
    )
    after = jax.tree.leaves(nnx.state((model, optimizer)))
    assert list(map(id, after)) == list(map(id, before))


def test_an_equinox_model_may_hold_functions_and_shapes():
    def make():
        layer = eqx.nn.Conv2d(6, 4, 3, key=jax.random.key(0))
        return eqx.nn.Sequential([layer, eqx.nn.Lambda(jax.nn.relu)])

    for model in (make(), eqx.filter_eval_shape(make)):
        (entry,) = explain(accelerate(model), jnp.ones((6, 8, 8)))
        assert (entry.epilogue, entry.name) == ("bias, relu", "layers/0")
        assert entry.source.startswith("_conv.py:")
        (entry,) = explain(accelerate(lambda model, x: model(x)), model, jnp.ones((6, 8, 8)))
        assert entry.source.startswith("test_explain.py:")


class Net(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(64, (7, 7), 2, dtype=x.dtype, name="stem <7x7> & " + "long_" * 30)(x)
        for _ in range(3):
            x = linen.relu(linen.Conv(64, (3, 3), dtype=x.dtype)(x))
        return x


@pytest.fixture(scope="module")
def training():
    x = jax.ShapeDtypeStruct((64, 224, 224, 3), "bfloat16")
    variables = jax.eval_shape(Net().init, jax.random.key(0), x)
    return explain(jax.grad(lambda v, x: accelerate(Net().apply)(v, x).sum()), variables, x)


def test_gradients_have_their_layers_name(training):
    assert [e.pass_ for e in training if e.name == "Net/Conv_1"] == ["fprop", "wgrad", "dgrad"]


def test_without_a_name_a_layer_goes_by_its_line():
    def model(x, w):
        y = conv(x, w)
        return jax.jit(lambda y: conv(y, w))(y)

    first = model.__code__.co_firstlineno
    labels = [entry.label for entry in explain(accelerate(model), X, W)]
    assert labels == [f"test_explain.py:{first + i}" for i in (1, 2)]


def test_the_table_groups_equal_layers_and_adds_up(training):
    lines = str(training.details()).splitlines()
    assert max(map(len, lines)) <= 80
    assert sum("Net/Conv_0 and 2 more" in line for line in lines) == 1
    rows = [re.fullmatch(r"  (\w+) .* (\d+) +~(\d+) +(\d+)%", line) for line in lines]
    passes, runs, times, shares = zip(*(row.groups() for row in rows if row), strict=True)
    # The last layer's forward pass and the first one's input gradient have epilogues of their own.
    assert passes == ("fprop", "wgrad", "fprop", "fprop", "dgrad", "dgrad", "wgrad")
    assert sorted(runs) == ["1", "1", "1", "1", "2", "2", "3"]
    assert sum(map(int, shares)) == pytest.approx(100, abs=2)
    assert sum(map(int, times)) == pytest.approx(training.microseconds, abs=3)
    assert re.search(
        rf"^total, .* 11 +~{training.microseconds:.0f} +100%$", str(training.details()), re.M
    )


def test_in_a_notebook_a_name_stays_text(training):
    tags, texts = set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(training.details()._repr_html_())
    assert {"table", "th", "td"} <= tags
    assert training[0].name in texts


class Blocks(eqx.Module):
    stem: eqx.nn.Conv2d
    blocks: list

    def __call__(self, x):
        x = self.stem(x)
        for first, second, shortcut in self.blocks:
            x = jnp.tanh(second(jnp.tanh(first(x))) + shortcut(x))
        return x


@pytest.mark.parametrize("wrap", [lambda f: f, eqx.filter_jit, eqx.filter_checkpoint])
def test_every_pass_of_an_equinox_layer_has_the_path_to_it(wrap):
    def make():
        layer = partial(eqx.nn.Conv2d, 16, 16, 3, padding=1, key=jax.random.key(0))
        return Blocks(layer(), [(layer(), layer(), layer()) for _ in range(2)])

    def loss(model, x):
        model = jax.tree.map(lambda leaf: leaf.astype(x.dtype), model)
        return jax.vmap(model)(x).sum()

    x = jax.ShapeDtypeStruct((2, 16, 8, 8), "bfloat16")
    report = explain(accelerate(jax.grad(wrap(loss))), eqx.filter_eval_shape(make), x)
    layers = [f"blocks/{block}/{layer}" for block in range(2) for layer in range(3)]
    for pass_, names in {"fprop": ["stem"], "dgrad": [], "wgrad": ["stem"]}.items():
        assert sorted(e.name for e in report if e.pass_ == pass_) == layers + names


def test_an_nnx_layer_has_its_path_too():
    assert [entry.name for entry in explain(accelerate(nnx_model()), X)] == ["layers/0"]


def with_many_misses(x, w):
    """Each part is missed for another reason, and the first is the largest."""
    with jax.named_scope("<b>decoder</b> " * 20):
        results = [conv(jnp.tile(x, (64, 1, 1, 1)), w)]
    results.append(cudnn_conv2d(x.astype(int), w.astype(int)))
    results.append(accelerate(jcc.disabled()(conv))(x, w))
    results.append(cudnn_conv2d(jnp.tile(x, (8, 1, 1, 1)), w, upsample=2, strides=2))
    with jcc.options(engine="cudnn"):
        results.append(cudnn_conv2d(jnp.tile(x, (16, 1, 1, 1)), w))
    return results + [cudnn_conv2d(x[:, :size], w) for size in range(1, 60)]


def test_the_summary_is_short_and_leads_with_the_largest_miss_and_what_to_do():
    report = explain(with_many_misses, jax.ShapeDtypeStruct((2, 64, 64, 16), "bfloat16"), W)
    lines, text = str(report).splitlines(), " ".join(str(report).split())
    assert len(lines) <= 25 < len(str(report.details()).splitlines())
    assert max(map(len, lines)) <= 80
    assert "61 of 64 convolution passes" in text
    counts = re.findall(r"^(?:on our kernels|on cuDNN|in XLA) +(\d+)", str(report), re.M)
    assert counts == ["60", "1", "3"]
    assert re.search(
        "first: [^:]*decoder</b> ?: XLA runs .* lax directly. To do: Call install", text
    )
    assert len(report.missed) == 5
    assert not [miss for miss in report.missed if "report it" in miss.advice]
    assert "<b>" not in report._repr_html_()


def test_a_scan_counts_each_of_its_steps():
    def model(x, w):
        return lax.scan(lambda x, _: (cudnn_conv2d(x, w), None), x, length=5)[0]

    report = explain(model, X, W)
    assert report[0].repeats == 5
    assert report.flops == 5 * report[0].flops > 0
    assert report.microseconds == 5 * report[0].microseconds


def _in_a_scan(step, x):
    return lax.scan(lambda x, _: step(x), x, length=2)


def _in_a_cond(step, x):
    return lax.cond(x.sum() > 0, step, lambda x: (x, x), x)


@pytest.mark.parametrize("around", [_in_a_scan, _in_a_cond])
def test_a_layer_whose_result_leaves_a_loop_or_a_branch_unused_is_not_listed(around):
    def model(x, w):
        return around(lambda x: (cudnn_conv2d(x, w), cudnn_conv2d(x, -w)), x)[0]

    assert len(explain(model, X, W)) == len(handler_calls(model, X, W)) == 1


PLANNED = {
    "stem": Conv((64, 224, 224, 3), (7, 7, 3, 64), (2, 2), ((3, 3), (3, 3))),
    "ragged": Conv((2, 9, 9, 5), (3, 3, 5, 7)),
    "patches": Conv((32, 224, 224, 3), (16, 16, 3, 768), (16, 16)),
    "depthwise": Conv((8, 30, 30, 64), (3, 3, 1, 64), groups=64),
    "transposed": Conv((8, 16, 16, 64), (2, 2, 64, 64), None, ((1, 1), (1, 1)), None, (2, 2)),
}


@pytest.mark.parametrize("limit", [None, 4096])
@pytest.mark.parametrize("name", PLANNED)
def test_without_a_gpu_it_shows_the_program_for_cuda(name, limit):
    case = PLANNED[name]
    layer = accelerate(lambda x, w: jax.nn.relu(drop_in(case)(x, w)))
    shapes = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in (case.x, case.w, case.y)]
    with jcc.options(workspace_limit=limit):
        report, calls = (f(three_passes(layer), *shapes) for f in (explain, handler_calls))
    assert len(calls) == 3
    for entry, call in zip(report, calls, strict=True):
        plan = entry.on_cuda
        assert (entry.route, plan.route) == ("xla", "native")
        assert f"tensor<{plan.workspace_bytes}xui8>" in call
        assert plan.takes_epilogue == ("region = " in call)
        assert bool(plan.fusion_reason) == (bool(entry.epilogue) and not plan.takes_epilogue)
        assert plan.dtypes == tuple(re.findall(r'\b(?:result_)?dtype = "(\w+)"', call))
        assert plan.rewrite_reason
        assert plan.workspace_reason
    assert ("space to depth" in report[0].on_cuda.rewrite) == (name == "patches")


def test_it_says_why_a_program_for_cuda_would_use_xla_or_fail():
    x, w = np.ones((1, 4, 5, 2), "int32"), np.ones((3, 3, 2, 2), "int32")
    assert "cuDNN has no int32 convolution" in str(explain(cudnn_conv2d, x, w))
    plan = explain(cudnn_conv2d, X, W, strides=2**31)[0].on_cuda
    assert plan.route == "error"
    assert "strides must be at most" in plan.reason


def test_fallback_cannot_see_lax_but_explain_does():
    with jcc.options(fallback="error"):
        assert "stablehlo.convolution" in lower_for_cuda(conv, X, W)
        assert "wrap the function in accelerate" in str(explain(conv, X, W))
    assert "cannot see one that never reaches" in jcc.options.__doc__


def without_fusion(x, w, b):
    with jcc.options(fusion=False):
        return cudnn_conv2d(x, w, b.ravel())


LEFT_OUT = {
    "the option fusion is off": without_fusion,
    "upsampling: the layer is strided": lambda x, w, b: cudnn_conv2d(x, w, upsample=2, strides=2),
}


@pytest.mark.parametrize("reason", LEFT_OUT)
def test_it_says_why_something_did_not_join(reason):
    first, *gradients = report = explain(LEFT_OUT[reason], X, W, B)
    (given,) = first.not_joined
    assert reason in given
    assert given in " ".join(str(report.details()).split())
    assert not any(entry.not_joined for entry in gradients)


def test_what_has_all_joined_has_no_such_reason():
    def ours_and_more(x, w, b):
        return jax.nn.relu(cudnn_conv2d(x, w, b.ravel()) + x)

    for model in (ours_and_more, lambda x, w, b: jax.nn.relu(conv(x, w) + b + x)):
        (entry,) = explain(accelerate(model), X, W, B)
        assert (entry.epilogue, entry.not_joined) == ("bias, residual, relu", ())


@pytest.mark.parametrize("seed", seeds(12, 200))
def test_flops_are_the_products_that_meet_no_padding(seed):
    case = random_case(np.random.default_rng([seed, 9]))
    x, w = np.ones(case.x, "float32"), np.ones(case.w, "float32")
    expected = 2 * round(case.forward(x, w).sum())
    in_lax = partial(
        lax.conv_general_dilated,
        x,
        w,
        case.strides,
        case.padding,
        case.spread,
        case.dilation,
        channels_last(case.rank),
        case.groups,
    )
    assert explain(in_lax).flops == expected
    # With both, we compute every position and then take the stride.
    if max(case.strides) == 1 or max(case.spread) == 1:
        assert {
            e.flops for e in explain(three_passes(drop_in(case)), x, w, np.ones(case.y, "f"))
        } == {expected}


@pytest.mark.gpu
def test_on_a_gpu_the_times_are_the_tuners():
    (entry,) = report = jcc.explain(cudnn_conv2d, X, W, activation="relu")
    assert (entry.microseconds, entry.estimated) == (entry.candidates[0].microseconds, False)
    assert entry.workspace_bytes == entry.on_cuda.workspace_bytes
    assert "~" not in str(report)


def test_xla_applies_the_epilogue_while_it_copies_a_rewrites_result():
    x, w = (jax.ShapeDtypeStruct(s, "bfloat16") for s in ((32, 56, 56, 250), (3, 3, 250, 250)))
    layer = partial(cudnn_conv2d, activation="relu")
    assert "rearranges the result anyway" in explain(layer, x, w)[0].on_cuda.fusion_reason
    assert not regions(layer, x, w)
