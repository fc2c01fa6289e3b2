"""Norms under `accelerate`, against the same without it."""

import re
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

import jax_cudnn_conv as jcc
from jax_cudnn_conv import accelerate, explain
from jax_cudnn_conv._passes import optimise
from jax_cudnn_conv._sharding.mode import mode_by_types

from ..helpers.cuda_on_cpu import stand_in
from ..helpers.norms import (
    NORMS,
    SPACE,
    close,
    first,
    loss,
    with_gradients,
)
from ..helpers.support import (
    assert_close,
    channels_last,
    large_operations,
    lower_for_cuda,
    normal,
    on_cpu,
    on_gpu,
    on_hopper,
    regions,
    run,
)
from ..helpers.sweeps import grid

pytestmark = pytest.mark.usefixtures("exact")


def conv(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, channels_last(2))


@pytest.fixture
def data(rng):
    return normal(rng, (4, 6, 5, 8)), normal(rng, (3, 3, 8, 8)) / 8, normal(rng, (2, 1, 1, 1, 8))


def between(norm):
    def block(x, w, p):
        y = jax.nn.silu(norm(conv(x, w) + p[1], p))
        return jax.nn.relu(norm(conv(y, w), p) + x)

    return lambda x, w, p: conv(y := block(x, w, p), w) + y


PLACES = {
    "after a bias": lambda norm, x, w, p: conv(jax.nn.silu(norm(conv(x, w) + p[1], p)), w),
    "before a residual": lambda norm, x, w, p: conv(y := jax.nn.relu(norm(x, p) + x), w) + y,
}


@grid(name=NORMS, place=PLACES)
def test_a_restated_norm_has_the_same_values_and_gradients(data, name, place):
    block = partial(PLACES[place], NORMS[name])
    with on_cpu():
        expected = jax.jit(with_gradients(block))(*data)
    with jcc.options(engine="kernel"):
        assert any({"sum", "moments"} & {*code} for code in regions(accelerate(block), *data))
        close(run(with_gradients(accelerate(block)), *data), expected)


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize("name", NORMS)
def test_a_norms_sums_are_ours_however_it_is_written(data, name):
    def passes(x, w, p):
        y, pullback = jax.vjp(accelerate(between(NORMS[name])), x, w, p)
        return pullback(y)

    report = explain(passes, *data)
    assert [(n.kind, "XLA" in n.how) for n in report.neighbours] == [("moments", False)] * 2
    assert "reduce" not in large_operations(lower_for_cuda(passes, *data), data[0].shape)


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


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize("name", NOT_NORMS)
def test_what_only_looks_like_such_a_norm_keeps_its_meaning(data, name):
    block = partial(PLACES["after a bias"], NOT_NORMS[name])
    with on_cpu():
        expected = jax.jit(with_gradients(block))(*data)
    # Where a cast is undone, a region skips its rounding, as XLA does on a GPU.
    close(
        run(with_gradients(accelerate(block)), *data), expected, 1e-2 if "round" in name else 1e-4
    )


@pytest.mark.usefixtures("forced")
def test_the_sums_beside_a_masked_layer_norm_stay_in_xlas_fusion(data):
    """No region takes a mask by position, and our sums would read their tensors once more."""

    def block(x, w, p):
        return jnp.sin(layer_norm(conv(x, w) + p[1], p) * x[..., :1] @ w[0, 0]).sum()

    report = explain(jax.grad(accelerate(block), (1, 2)), *data)
    assert {found.how for found in report.sums} == {"inside a fusion of XLA's"}


def test_explain_says_why_xla_takes_the_sums(data):
    block = accelerate(between(NORMS["linen batch"]))
    assert "by XLA, as they are too short" in " ".join(str(explain(block, *data).details()).split())
    with jcc.options(norms=False):
        assert not explain(block, *data).neighbours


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
    with on_cpu(), jax.enable_x64(True), stand_in():
        block, data = between(norm), [np.float64(a) for a in data]
        got, expected = (jax.jit(TRANSFORMS[name](f))(*data) for f in (accelerate(block), block))
    close(got, expected, 1e-9)


@pytest.mark.usefixtures("calls")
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
def test_the_sums_are_fused_into_the_convolutions_calls(rng, family, kind):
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
    assert len(re.findall(r'region = "[^"]*; (?:sum|moments) ', program)) == 4
    if (kind, family) == ("batch", "narrow"):
        assert all("in the call of" in found.how for found in report.neighbours)
    elif width >= 64:
        assert all("in the call of" in found.how for found in (*report.neighbours, *report.sums))


@pytest.mark.usefixtures("forced")
@pytest.mark.skipif(on_gpu() and not on_hopper(), reason="needs an H100 or H200")
@pytest.mark.parametrize(
    "layer", [linen.BatchNorm(False), linen.GroupNorm(4)], ids=["batch", "group"]
)
def test_in_float32_the_sums_join_dense_layers_too(rng, layer):
    x, w, p = normal(rng, (3, 37, 24, 64)), normal(rng, (3, 3, 64, 64)) / 24, normal(rng, (2, 64))

    def block(x, w, p):
        def convolve(x):
            return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, channels_last(2))

        variables = {"params": {"scale": p[0], "bias": p[1]}}
        return convolve(jax.nn.silu(layer.apply(variables, convolve(x), mutable="batch_stats")[0]))

    with on_cpu():
        expected = jax.jit(with_gradients(block))(x, w, p)
    with jax.default_matmul_precision(None):
        got = run(with_gradients(accelerate(block)), x, w, p, engines="hopper")
        program = lower_for_cuda(jax.grad(loss(accelerate(block)), 1), x, w, p)
    assert_close(got, expected, "tf32")
    assert len(re.findall(r'region = "[^"]*; (?:sum|moments) ', program)) == 2
    assert "norm_sums" not in program


@pytest.mark.usefixtures("forced", "through_the_pass")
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


@pytest.mark.usefixtures("forced", "calls")
def test_the_tangent_in_a_custom_jvp_rule_is_not_taken_for_a_norm(data):
    norm = jax.custom_jvp(NORMS["centred instance"])
    norm.defjvp(partial(jax.jvp, NORMS["centred instance"]))
    x, _, p = data
    with on_cpu():
        close(jax.jit(with_gradients(accelerate(norm)))(x, p), with_gradients(norm)(x, p))


def test_xla_reads_each_blocks_result_instead_of_working_it_out_again(rng):
    """It would keep every block's input in memory for that."""

    def blocks(x, w):
        for _ in range(3):
            x = jax.nn.relu(jax.nn.standardize(conv(x, w), (0, 1, 2)) + x)
        return x

    x, w = normal(rng, (4, 32, 32, 16)), normal(rng, (3, 3, 16, 16))
    graph = optimise(jax.make_jaxpr(accelerate(blocks))(x, w).jaxpr, mode_by_types)
    *inner, _ = (node for node in graph.nodes if "region" in node.params)
    assert [graph.only_user(node).name for node in inner] == ["optimization_barrier"] * 2
