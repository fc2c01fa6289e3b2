"""`compare`."""

import dataclasses
import functools
import json
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import jax_cudnn_conv as jcc
from jax_cudnn_conv._api import compare as comparing
from jax_cudnn_conv._api.compare import measuring, values
from jax_cudnn_conv._api.compare.breakdown import read_profile
from jax_cudnn_conv._api.compare.differences import Flaw, Gaps, Label
from jax_cudnn_conv._api.compare.report import Measured
from jax_cudnn_conv._api.compare.subject import Subject
from jax_cudnn_conv._api.compare.widening import widened

from ..helpers.support import normal

pytestmark = pytest.mark.jax_range


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(measuring, "_MOST_CALLS", 2)


def layer(params, x):
    return jnp.tanh(lax.conv(x, params["w"].astype(x.dtype), (1,), "SAME"))


@pytest.fixture
def call(rng):
    return {"w": normal(rng, (16, 16, 3)) / 7}, normal(rng, (4, 16, 40), "bfloat16")


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x, training):
        x = linen.Conv(16, (3, 3), dtype="bfloat16")(x)
        x = linen.silu(linen.BatchNorm(not training, dtype="bfloat16")(x))
        return linen.Conv(4, (3, 3), dtype="bfloat16")(x)


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.Conv(3, 8, (3,), rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.conv(x)))


def names(trial, kind):
    return {d.name for d in trial.differences if d.kind == kind and d.name}


def test_a_model_given_by_its_shapes_runs_both_ways_beside_float32(calls):
    x = jax.ShapeDtypeStruct((4, 12, 12, 3), "float32")
    variables = jax.eval_shape(functools.partial(Linen().init, training=True), jax.random.key(0), x)
    report = jcc.compare(Linen().apply, variables, x, True, mutable="batch_stats")
    assert report.agrees, report
    # The first layer needs no input gradient.
    passes = ["dgrad", "fprop", "fprop", "wgrad", "wgrad"]
    assert sorted(entry.pass_ for entry in report.explanation) == passes
    assert {call["pass"] for call in calls if "pass" in call} == set(passes)
    assert "args[0]/params/Conv_0/kernel" in names(report.with_gradients, "gradients")
    assert "result/1/batch_stats/BatchNorm_0/var" in names(report.forward, "results")
    (y,) = (d for d in report.forward.differences if d.name == "result/0")
    assert all(2**-10 < error < 2**-6 for error in (y.plain, y.accelerated))
    assert report.with_gradients.plain.bytes > report.forward.plain.bytes > 4 * math.prod(x.shape)
    assert max(map(len, repr(report).splitlines())) <= 80


def test_no_state_changes_but_what_would_is_compared(rng):
    model, count = Nnx(nnx.Rngs(0)), jax.new_ref(jnp.zeros(()))

    def counting(model, x):
        count[...] += 1
        return model(x) * count[...]

    def state():
        return [str(leaf) for leaf in (*jax.tree.leaves(nnx.state(model)), count[...])]

    before, report = state(), jcc.compare(counting, model, normal(rng, (4, 20, 3)))
    assert (state(), report.agrees, report.notes) == (before, True, ())
    assert names(report.forward, "results") == {"result", "args[0]/norm/mean", "args[0]/norm/var"}


def test_which_arrays_are_the_parameters(call):
    params, x = call
    module, x32 = eqx.nn.Conv1d(16, 4, 3, key=jax.random.key(0)), x[0].astype("float32")
    cases = {
        "args[0]": (layer, call, {}),
        "args[1]": (lambda x, params, state: layer(params, x), (x, params, params), {}),
        "params": (layer, (), {"params": params, "x": x}),
        "fn": (functools.partial(layer, params), (x,), {}),
        "args[0], args[1]": (lambda x, w: layer({"w": w}, x), (x, params["w"]), {}),
    }
    assert [Subject(*case).parameters for case in cases.values()] == list(cases)
    assert Subject(module, (x32,), {}).parameters == "fn"


class Stateful:
    """Like a Keras model, it is no pytree, and assigns to its own variables."""

    def __init__(self, rng):
        self.kernels, self.total = [normal(rng, (16, 16, 3)) / 7 for _ in range(2)], jnp.ones(())

    def __call__(self, x, fails=False):
        self.total += x.sum()
        assert not fails
        return layer({"w": self.kernels[1]}, layer({"w": self.kernels[0]}, x))


def test_an_object_with_variables_keeps_them_and_gets_their_gradients(rng, call):
    model, (_, x) = Stateful(rng), call
    report = jcc.compare(model, x)
    assert (report.agrees, report.parameters, model.total) == (True, "fn", 1)
    assert [entry.pass_ for entry in report.explanation].count("wgrad") == 2
    assert len(jcc.explain(jcc.accelerate(model), x)) == 2
    with pytest.raises(AssertionError):
        jcc.explain(model, x, fails=True)
    assert model.total == 1


def test_what_it_cannot_or_should_not_differentiate_runs_forward_and_says_why(call):
    def loss(params, x):
        return layer(params, x).sum()

    def looping(params, x):
        return lax.while_loop(lambda x: x.max() > 1, lambda x: layer(params, x), x)

    def penalised(params, x):
        return jax.grad(loss, 1)(params, x).sum()

    for function, reason in ((jax.grad(loss), "takes its own"), (looping, "JAX cannot")):
        subject = Subject(function, call, {})
        assert [program.name for program in subject.programs] == ["forward"]
        assert reason in subject.notes[0]
    assert Subject(penalised, call, {}).notes == []
    assert "already uses" in Subject(jcc.accelerate(layer), call, {}).notes[0]


@pytest.mark.parametrize(
    ("fault", "kinds"),
    [
        (lambda y: 1.05 * y, {"results", "gradients"}),
        (lambda y: 1.5 * y - lax.stop_gradient(0.5 * y), {"gradients"}),
        (lambda y: y.at[0, 0, 0].set(jnp.nan), {"results"}),
    ],
    ids=["scaled", "gradient", "nan"],
)
def test_a_wrong_value_is_told_from_rounding(monkeypatch, call, fault, kinds):
    monkeypatch.setattr(comparing, "accelerate", lambda f: lambda *xs: [fault(f(*xs)[0])])
    report = jcc.compare(layer, *call)
    assert {d.kind for d in report.with_gradients.differences if not d.agrees} >= kinds
    assert (report.agrees, "Do not" in report.verdict) == (False, True)
    assert ("TOO FAR" if "gradients" in kinds else "NAN OR INF") in repr(report)


def test_an_error_that_hangs_on_one_rounding_is_not_taken_for_a_fault(monkeypatch, rng):
    def model(params, x):
        rounded = lax.reduce_precision(params["a"].astype("bfloat16"), 8, 7).astype("float32")
        return (1 + 100 * lax.stop_gradient(rounded - params["a"])) * x.astype("float32")

    def rounding_elsewhere(function):
        return lambda a, x: function(a + 2**-8, x)

    monkeypatch.setattr(comparing, "accelerate", rounding_elsewhere)
    # The plain way hits this number, and the other is as far from it as can be.
    call = {"a": jnp.float32(1.5)}, normal(rng, (100,))
    report = jcc.compare(model, *call)
    assert report.agrees
    assert "pooled over 8 runs" in report.notes[0]
    monkeypatch.setattr(values, "_RUNS_IN_DOUBT", 1)
    assert not jcc.compare(model, *call).agrees


def test_one_small_wrong_array_is_found_among_large_right_ones(rng):
    exact = [rng.standard_normal(size) for size in (10**5, 64, 64)]
    exact[2] *= 0  # As for a bias before a batch norm.
    plain, fast = ([a + 1e-3 * rng.standard_normal(a.size) for a in exact] for _ in range(2))
    fast[1] *= 1.1
    labels = [Label("gradients", name, 0) for name in ("large", "wrong", "zero")]
    gaps = Gaps(labels, 2**-11)
    gaps.add(plain, fast, dict(zip(labels, exact, strict=True)))
    found = gaps.differences()
    assert [d.name for d in found if not d.agrees] == ["", found[1].name] == ["", "wrong"]


def flaws(plain, fast, precise):
    labels = [Label("results", str(i), i) for i in range(len(plain))]
    gaps = Gaps(labels, 2**-8)
    gaps.add(plain, fast, dict(zip(labels, precise, strict=True)))
    return [d.flaw for d in sorted(gaps.differences(), key=lambda d: d.name)[1:]]


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.fixture
def runs(rng):
    """Two that round in their own ways, and the reference."""
    exact = rng.standard_normal((4, 128, 128, 4))
    return *(
        (exact + 1e-3 * rng.standard_normal(exact.shape)).astype(jnp.bfloat16) for _ in "ab"
    ), exact


def test_no_array_borrows_anothers_tolerance(runs):
    plain, fast, exact = runs
    noise = [1e3 * np.sin(1e3 * np.float64(a)) for a in runs]
    assert flaws([plain, noise[0]], [2 * fast, noise[1]], [exact, noise[2]]) == [Flaw.TOO_FAR, None]


@pytest.mark.parametrize("fill", [1, -1e9, -np.inf, np.nan])
def test_a_few_wrong_elements_are_found_whatever_else_the_array_holds(runs, fill):
    plain, fast, exact = (changed(a, np.s_[:, 40:100], jnp.bfloat16(fill)) for a in runs)
    cornered = changed(fast, np.s_[:, 0, 0], 0)
    assert flaws([plain] * 2, [fast, cornered], [exact] * 2) == [None, Flaw.ELEMENTS]


@pytest.mark.parametrize(
    ("values", "flaw"),
    [
        ((np.nan, np.nan, np.nan), None),
        ((np.nan, 0, np.nan), Flaw.NON_FINITE),
        ((np.inf, np.nan, np.inf), Flaw.NON_FINITE),
        ((np.inf, -np.inf, np.inf), Flaw.NON_FINITE),
        ((np.inf, 2**17, 2**17), None),  # XLA has overflowed in a rounding that we leave out.
        ((np.inf, 1, 2**17), Flaw.TOO_FAR),
    ],
)
def test_an_array_is_judged_by_where_it_is_not_finite(runs, values, flaw):
    assert flaws(*([changed(a, (0, 0, 0, 0), v)] for a, v in zip(runs, values, strict=True))) == [
        flaw
    ]


def test_one_nan_in_the_input_hides_nothing(monkeypatch, call):
    params, x = call
    x = changed(x, (0, 0, 0), np.nan)
    report = jcc.compare(lambda p, x: layer(p, x) - layer(p, x).mean(), params, x)
    assert {d.flaw for d in report.forward.differences} == {Flaw.UNJUDGED}
    assert (report.agrees, "could not be judged" in report.verdict) == (False, True)
    monkeypatch.setattr(comparing, "accelerate", lambda f: lambda *xs: [f(*xs)[0] * jnp.nan])
    assert jcc.compare(layer, params, x).forward.differences[0].flaw is Flaw.NON_FINITE


@pytest.mark.parametrize("fault", [1, 30])
def test_a_norm_of_a_constant_input_is_no_alarm_unless_it_is_wrong(monkeypatch, call, fault):
    def model(params, x):
        y = lax.conv(x, params["w"], (1,), "VALID")
        return jax.nn.relu(
            (y - y.mean((0, 2), keepdims=True)) * lax.rsqrt(y.var((0, 2), keepdims=True) + 1e-5)
        )

    monkeypatch.setattr(
        comparing,
        "accelerate",
        lambda f: lambda *xs: [fault * jcc.accelerate(f)(*xs)[0] + 0.1 * (fault - 1)],
    )
    assert jcc.compare(model, call[0], np.ones((3, 16, 41), "float32")).agrees == (fault == 1)


def test_the_reference_is_in_float32_whatever_the_function_casts_to(rng):
    def model(dtype, w, x):
        def block(x):
            return jax.nn.relu(jax.jit(jnp.matmul)(x.astype(dtype), w.astype(dtype))) + 0.5

        def looped(x):
            return lax.scan(lambda x, _: (block(x).astype("float32"), None), x, length=2)[0]

        kept = jax.random.uniform(jax.random.key(0), x.shape, "bfloat16") < 0.5
        loss = lambda x: (jax.checkpoint(block)(x) * kept).sum()  # noqa: E731
        return [jax.grad(loss)(x), lax.cond(x.sum() > -1e9, looped, lambda x: x, x)]

    operands = normal(rng, (16, 16)) / 4, normal(rng, (8, 16))
    with jax.default_matmul_precision("highest"):
        expected = model("float32", *operands)
    actual = jax.jit(widened(functools.partial(model, "bfloat16")))(*operands)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_without_a_reference_it_says_so(monkeypatch, call):
    def exhausted(*_):
        raise RuntimeError("Out of memory\nand a long log")

    monkeypatch.setattr(values, "widened", lambda _: exhausted)
    report = jcc.compare(layer, *call)
    assert report.notes == ("There is no run in float32: Out of memory",)
    assert not report.agrees
    assert "could not be judged" in on_a_gpu(report, 1, 2).verdict


def on_a_gpu(report, ours, xla):
    times = {"accelerated": Measured(ours, 1, 1), "plain": Measured(xla, 1, 1)}
    trial = dataclasses.replace(report.with_gradients, **times)
    return dataclasses.replace(report, on_gpu=True, with_gradients=trial, breakdown={"cuDNN": 0.5})


def test_the_verdict_and_the_text(call):
    params, x = call
    report = jcc.compare(lambda p, x: layer(p["<b>"], x) * p["a"], {"<b>": params, "a": x}, x)
    assert "without an NVIDIA GPU" in dataclasses.replace(report, on_gpu=False).verdict
    assert on_a_gpu(report, 1, 1.01).verdict.startswith("Leave it off")
    fast = on_a_gpu(report, 1, 1.5)
    assert fast.verdict.startswith("Turn it on: with gradients, it runs at 1.50x")
    assert "busy for only 50%" in repr(fast)
    assert "args[0]/&lt;b&gt;/w" in fast.details()._repr_html_()


def test_the_summary_stays_short_whatever_there_is_to_say(call):
    report = on_a_gpu(jcc.compare(layer, *call), 1, 1.5)
    whole = report.with_gradients.differences
    wrong = [dataclasses.replace(whole[0], name=f"{i}" * 200, flaw=Flaw.TOO_FAR) for i in range(99)]
    trial = dataclasses.replace(report.with_gradients, differences=(*whole, *wrong))
    report = dataclasses.replace(report, with_gradients=trial, notes=("A long note. " * 50,) * 9)
    lines = repr(report).splitlines()
    assert lines[0].startswith("Do not turn it on yet")
    assert 20 < len(lines) <= 25
    assert max(map(len, lines)) <= 80


def test_a_profile_is_read_by_kind_with_overlaps_counted_once():
    kernels = [
        ("hopper_fprop_dgrad", 0, 4), ("region_total", 3, 2),
        ("input_add_reduce_fusion_3", 10, 3),
        ("loop_convert_fusion", 20, 5), ("wrapped_transpose_1", 30, 6), ("nvjet_sm90_tst", 40, 7),
        ("sm90_xmma_wgrad_indexed_implicit_gemm_bf16", 50, 8),
    ]  # fmt: skip
    events = "".join(
        f"events {{ metadata_id: {i} offset_ps: {start * 10**9} duration_ps: {time * 10**9} }}"
        for i, (_, start, time) in enumerate(kernels, 1)
    )
    known = "".join(
        f"event_metadata {{ key: {i} value {{ id: {i} name: {json.dumps(name)} }} }}"
        for i, (name, *_) in enumerate(kernels, 1)
    )
    lines = f'lines {{ name: "Stream #1" {events} }} lines {{ name: "XLA Ops" {events} }}'
    text = f'planes {{ name: "/device:GPU:0" {lines} {known} }}'
    assert read_profile(jax.profiler.ProfileData.from_text_proto(text), 1) == {
        "cuDNN": 8, "matrix products": 7, "copies and transposes": 6, "our convolutions": 4,
        "XLA's element-wise kernels": 5, "XLA's reductions": 3,
        "our separate sums and epilogues": 1,
    }  # fmt: skip


@pytest.mark.gpu
def test_on_a_gpu_the_profile_shows_our_kernels(rng):
    def depthwise(w, x):
        layout = ("NWC", "WIO", "NWC")
        return lax.conv_general_dilated(x, w, (1,), "SAME", None, None, layout, 64)

    report = jcc.compare(depthwise, normal(rng, (7, 1, 64)), normal(rng, (8, 2048, 64)))
    assert report.agrees, report
    assert "our convolutions" in report.breakdown.keys() - report.plain_breakdown.keys()


def test_bad_calls_name_their_cause(call):
    with pytest.raises(TypeError, match="`apply` method"):
        jcc.compare(object())
    with pytest.raises(ValueError, match="no floating-point array"):
        jcc.compare(lambda *call: layer(*call).argmax(), *call)
    with pytest.raises(TypeError, match="under a trace"):
        jax.jit(lambda *call: jcc.compare(layer, *call).speedup)(*call)


@pytest.mark.parametrize("is_noise", [True, False])
def test_noise_that_the_reference_shares_is_told_by_how_it_jumps(rng, is_noise):
    """A float32 norm of a constant is zero. Both plain runs may miss that alike, and we may not."""
    label, steady = Label("results", "", 0), normal(rng, 100)
    gaps = Gaps([label], 2.0**-11)
    for _ in range(3):
        plain = normal(rng, 100) if is_noise else steady
        gaps.add([plain], [0 * plain], {label: 1.01 * plain})
    assert gaps.is_in_doubt
    assert gaps.restart_noise() == is_noise
