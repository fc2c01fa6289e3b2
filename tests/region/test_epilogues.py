"""The bias, residual and activation as part of the call. The reference is the NumPy convolution,
or lax on the CPU for derivatives, followed by `jax.nn`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.ad_checkpoint import saved_residuals
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_cudnn_conv as jcc

from ..helpers.random_cases import random_case, random_depthwise_case, random_narrow_case
from ..helpers.reference import Conv
from ..helpers.support import (
    ACTIVATIONS,
    assert_close,
    channels_last,
    large_operations,
    lower_for_cuda,
    normal,
    on_cpu,
    on_hopper,
    regions,
    run,
)
from ..helpers.sweeps import seeds

SAME = ((1, 1), (1, 1))
DENSE = Conv((4, 14, 18, 64), (3, 3, 64, 64), None, SAME)
SMALL = Conv((2, 5, 6, 4), (3, 3, 4, 4), None, SAME)
FAMILIES = {
    "cudnn": (DENSE, {"engine": "cudnn"}),
    # On Hopper, a layer so large gets the kernel for that GPU.
    "dense": (Conv((10, 28, 36, 64), DENSE.w, None, SAME), {"autotune": False}),
    "depthwise": (Conv(DENSE.x, (3, 3, 1, 64), None, SAME, groups=64), {"engine": "kernel"}),
    "narrow": (Conv(DENSE.x, (3, 3, 16, 64), None, SAME, groups=4), {"engine": "kernel"}),
}


def operands(rng, case, dtype="float32"):
    """x, w, bias and residual, scaled so that the sums lie where the activations bend."""
    x, w, bias, residual = (normal(rng, shape) for shape in (case.x, case.w, case.y[-1:], case.y))
    return [
        a.astype(jnp.dtype(dtype)) for a in (x, 2 * w / np.prod(case.w[:-1]) ** 0.5, bias, residual)
    ]


def ours(case, activation):
    conv = (jcc.cudnn_conv1d, jcc.cudnn_conv2d, jcc.cudnn_conv3d)[case.rank - 1]
    geometry = {name: getattr(case, name) for name in ("strides", "padding", "dilation", "groups")}
    return lambda x, w, bias=None, residual=None: conv(
        x, w, bias, residual=residual, activation=activation, **geometry
    )


def with_lax(case, activation):
    layout = channels_last(case.rank)
    geometry = (case.strides, case.padding, case.spread, case.dilation, layout, case.groups)

    def layer(x, w, bias, residual):
        y = lax.conv_general_dilated(x, w, *geometry)
        return activation(y + jnp.broadcast_to(bias, y.shape) + residual)

    return layer


def expected(case, activation, x, w, bias=0.0, residual=0.0):
    z = case.forward(x, w) + np.asarray(bias, np.float64) + np.asarray(residual, np.float64)
    with on_cpu():
        return np.asarray(activation(z.astype(np.float32)))


def epilogues(fn, *args):
    return [entry.epilogue for entry in jcc.explain(fn, *args) if entry.epilogue]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_xla_is_left_none_of_it(rng, name):
    data = operands(rng, DENSE, "float16")
    layer = ours(DENSE, ACTIVATIONS[name])
    assert not large_operations(lower_for_cuda(layer, *data), DENSE.y)
    assert_close(run(layer, *data), expected(DENSE, ACTIVATIONS[name], *data), "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_values_and_non_finite_inputs(rng, name, family):
    (case, options), activation = FAMILIES[family], ACTIVATIONS[name]
    data = operands(rng, case, "float16")
    with jcc.options(**options):
        assert_close(
            run(ours(case, activation), *data), expected(case, activation, *data), "bfloat16"
        )
        (entry,) = jcc.explain(ours(case, activation), *data)
        data[0][1, 4, 5, 6] = data[3][2, 3, 4, 5] = np.nan
        data[3][3, 0, 0, :2] = np.inf, -np.inf
        y = np.asarray(run(ours(case, activation), *data), np.float32)
    assert entry.epilogue.startswith("bias, residual, ")
    assert entry.fused == ("/kernel" in entry.engine or entry.engine.endswith("+fused"))
    if family == "dense":
        assert ("hopper" in entry.engine) == on_hopper()
    np.testing.assert_allclose(y, expected(case, activation, *data), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("seed", seeds(12, 200, "FUSION_CASES"))
def test_random_layers(seed):
    """They run through `accelerate`, which also fuses layers whose input is dilated."""
    rng = np.random.default_rng([5, seed])
    case = (random_case, random_depthwise_case, random_narrow_case)[seed % 3](rng)
    dtype = "bfloat16" if seed % 3 == 2 or seed % 2 else "float32"
    activation = list(ACTIVATIONS.values())[seed % len(ACTIVATIONS)]
    data = operands(rng, case, dtype)
    y = run(jcc.accelerate(with_lax(case, activation)), *data)
    reference = expected(case, activation, *data)
    # Unfused, the sum is rounded before the terms that may cancel it are added.
    tolerance = {"bfloat16": 0.05, "float32": 0.01}[dtype]
    np.testing.assert_allclose(np.asarray(y, np.float32), reference, rtol=tolerance, atol=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "terms", "dtype"),
    [
        ("relu", 4, "float32"),
        ("relu", 3, "bfloat16"),
        ("silu", 3, "float32"),
        ("elu", 4, "bfloat16"),
    ],
)
def test_cudnn_is_timed_both_fused_and_unfused(rng, name, terms, dtype):
    case = Conv((4, 64, 72, 64), (1, 1, 64, 128))
    layer, data = ours(case, ACTIVATIONS[name]), operands(rng, case, dtype)[:terms]
    with jcc.options(engine="cudnn"):
        (entry,) = jcc.explain(layer, *data)
    best = {"+fused" in c.engine: c.engine for c in reversed(entry.candidates)}
    assert set(best) == {False, name == "relu"}, entry.refusals
    assert not [reason for reason in entry.refusals if "wrong result" in reason]
    for fused, engine in best.items():
        with jcc.options(engine=engine):
            y = run(layer, *data, engines=engine)
            assert jcc.explain(layer, *data)[0].fused == fused
        assert_close(y, expected(case, ACTIVATIONS[name], *data), "bfloat16")


@pytest.mark.parametrize("present", ["bias", "residual", "activation"])
def test_each_part_alone(rng, present):
    x, w, bias, residual = operands(rng, DENSE, "float16")
    terms = {
        name: array for name, array in [("bias", bias), ("residual", residual)] if name == present
    }
    activation = jax.nn.relu if present == "activation" else None
    y = run(lambda x, w, terms: ours(DENSE, activation)(x, w, **terms), x, w, terms)
    assert_close(y, expected(DENSE, activation or (lambda z: z), x, w, **terms))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_residual_may_be_the_input_even_if_donated(rng, family):
    case, options = FAMILIES[family]
    x, w, bias, _ = operands(rng, case, "bfloat16")
    with jcc.options(**options):
        block = jax.jit(lambda x: ours(case, "relu")(x, w, bias, x), donate_argnums=0)
        y = np.asarray(block(jnp.asarray(x)), np.float32)
    np.testing.assert_allclose(y, expected(case, jax.nn.relu, x, w, bias, x), 0.02, 0.04)


def test_any_function_may_be_the_activation(rng):
    data = operands(rng, SMALL)
    traced_slope = partial(jax.nn.leaky_relu, negative_slope=jnp.float32(0.3))
    for function, word in (jnp.sin, "sin"), (jax.nn.swish, "silu"), (traced_slope, "leaky_relu"):
        assert epilogues(ours(SMALL, function), *data[:3]) == [f"bias, {word}"]
        assert_close(run(ours(SMALL, function), *data), expected(SMALL, function, *data), "tf32")
    with jcc.options(fusion=False):
        assert not epilogues(ours(SMALL, "relu"), *data)


@pytest.mark.parametrize("name", ACTIVATIONS)
@jax.enable_x64(True)
def test_derivatives_to_the_second_order(rng, name):
    """In float32, gelu's own second derivative differs between devices by more than a sum does."""
    data, tangents = (tuple(operands(rng, SMALL, "float64")) for _ in range(2))

    def derivatives(layer, data):
        gradient = jax.grad(lambda *a: jnp.sum(jnp.sin(layer(*a))), range(4))
        return jax.jvp(layer, data, tangents), jax.jvp(gradient, data, tangents)

    with on_cpu():
        reference = jax.jit(partial(derivatives, with_lax(SMALL, ACTIVATIONS[name])))(data)
    assert_close(run(partial(derivatives, ours(SMALL, ACTIVATIONS[name])), data), reference)


@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gradients_at_the_kinks_and_for_nan(rng, name):
    x, w, bias, _ = operands(rng, SMALL)
    z = np.resize(np.float32([0, -0.0, 6, np.nan, -1, 1, 7]), SMALL.y)

    def gradient(layer, z):
        return jax.grad(lambda z: layer(0 * x, w, 0 * bias, z).sum())(z)

    with on_cpu():
        reference = gradient(with_lax(SMALL, ACTIVATIONS[name]), z)
    actual = jax.jit(partial(gradient, ours(SMALL, ACTIVATIONS[name])))(z)
    np.testing.assert_allclose(actual, reference, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_no_more_is_saved_than_in_plain_jax(rng, name):
    def saved(make):
        residuals = saved_residuals(
            make(DENSE, ACTIVATIONS[name]), *operands(rng, DENSE, "bfloat16")
        )
        return sum(aval.size * aval.dtype.itemsize for aval, _ in residuals)

    assert 0 < saved(ours) <= saved(with_lax)


@pytest.mark.usefixtures("exact")
def test_without_an_activation_it_can_be_transposed(rng):
    x, w, bias, dy = operands(rng, SMALL)

    def transposed(layer, dy):
        return jax.linear_transpose(lambda x, bias: layer(x, w, bias, x), x, bias)(dy)

    _, dx, _ = SMALL.passes(x, w, dy)
    assert_close(run(partial(transposed, ours(SMALL, None)), dy), (dx + dy, dy.sum((0, 1, 2))))


@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize("mapped", ["x", "xr", "w", "b", "r", "wb", "xwbr"])
def test_vmap_and_its_gradient(rng, mapped):
    members = [operands(rng, SMALL) for _ in range(3)]
    axes = tuple(1 if name in mapped else None for name in "xwbr")
    data = [
        a[0] if axis is None else np.stack(a, 1) for *a, axis in zip(*members, axes, strict=True)
    ]

    def both(make, *data):
        y, pullback = jax.vjp(jax.vmap(make(SMALL, jax.nn.silu), axes), *data)
        return y, pullback(jnp.cos(y))

    with on_cpu():
        reference = both(with_lax, *data)
    assert_close(run(partial(both, ours), *data), reference)
    assert epilogues(jax.vmap(ours(SMALL, "silu"), axes), *data) or mapped in "br"


def test_shard_map_sums_each_parameters_gradient_once(rng):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    specs, data = (P("data"), P(), P(), P("data")), operands(rng, SMALL)
    mapped = jax.shard_map(ours(SMALL, "relu"), mesh=mesh, in_specs=specs, out_specs=P("data"))

    def gradients(layer):
        return jax.jit(jax.grad(lambda *a: jnp.sum(layer(*a) ** 2), range(4)))(*data)

    with on_cpu():
        assert_close(gradients(mapped), gradients(with_lax(SMALL, jax.nn.relu)))


@pytest.mark.parametrize(
    ("case", "dtype", "activation"),
    [
        (DENSE, "bfloat16", "relu6"),
        (FAMILIES["depthwise"][0], "float32", "relu6"),
        (Conv((16, 128, 128, 3), (3, 3, 3, 64), None, SAME), "bfloat16", "relu6"),
        (Conv(DENSE.x, (3, 3, 64, 3)), "bfloat16", "relu6"),
        (Conv((32, 56, 56, 250), (3, 3, 250, 250)), "bfloat16", "none"),
        (Conv(DENSE.x, DENSE.w, spread=(2, 2)), "bfloat16", "relu6"),
        (Conv((32, 63, 63, 64), (3, 3, 64, 8), spread=(2, 2)), "bfloat16", "relu6"),
    ],
)
def test_what_the_call_takes_and_what_is_left_to_xla(rng, case, dtype, activation):
    layer = jcc.accelerate(with_lax(case, jax.nn.relu6))
    data = operands(rng, case, dtype)
    assert len(regions(layer, *data)) == (activation != "none")
    assert ("stablehlo.maximum" in lower_for_cuda(layer, *data)) == (activation == "none")


def test_convs_saveable_saves_a_convolutions_result(rng):
    def passes(**policy):
        block = jax.checkpoint(lambda *a: jnp.sin(ours(SMALL, "relu")(*a)).sum(), **policy)
        return [e.pass_ for e in jcc.explain(jax.value_and_grad(block, 1), *operands(rng, SMALL))]

    assert passes() == ["fprop", "fprop", "wgrad"]
    assert passes(policy=jcc.convs_saveable) == ["fprop", "wgrad"]


@pytest.mark.usefixtures("through_the_pass")
@pytest.mark.parametrize("shape", [(32, 16, 16), (1, 80, 80), (2, 3, 400, 2)])
def test_a_kernel_of_ours_sums_a_bias_gradient(rng, shape):
    x, dy = normal(rng, (2, *shape, 16))
    w, bias = normal(rng, (*[1] * (len(shape) - 1), 16, 16)), normal(rng, (16,))
    convolve = getattr(jcc, f"cudnn_conv{len(shape) - 1}d")

    def gradient(dy):
        return jax.vjp(partial(convolve, x, w), bias)[1](dy)[0]

    assert regions(gradient, dy) == [["whole", "sum"]]
    assert_close(jax.jit(gradient)(dy), np.float64(dy).reshape(-1, 16).sum(0))


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_exact"])
def test_a_region_rounds_a_smooth_activations_derivative_once(name):
    z = np.linspace(-3, 8, 4096).astype(jnp.bfloat16).reshape(1, -1, 1)

    def layers(z, w):
        return jcc.cudnn_conv1d(jcc.cudnn_conv1d(z, w, activation=name), w)

    def slope(z, w):
        return jax.vjp(partial(layers, w=w), z)[1](jnp.ones_like(z))[0]

    with on_cpu():
        exact = jax.grad(lambda z: ACTIVATIONS[name](z).sum())(np.float32(z))
    np.testing.assert_allclose(
        np.float32(run(slope, z, np.ones((1, 1, 1), z.dtype))), exact, rtol=2**-8, atol=1e-5
    )
