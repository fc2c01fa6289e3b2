"""Norms on meshes of CPU devices under the CUDA lowering, and exported."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from flax import linen
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_cudnn_conv as jcc

from ..helpers.norms import close
from ..helpers.support import channels_last, collectives, normal, on_cpu
from .test_sharding import AUTO, EXPLICIT, make_mesh, place

pytestmark = [pytest.mark.usefixtures("exact"), pytest.mark.jax_range]


def block(layer, x, w, scale):
    def norm(y):
        variables = {"params": {"scale": scale, "bias": -scale}}
        return layer.apply(variables, y, mutable="batch_stats")[0]

    def conv(x):
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, channels_last(2))

    return jax.nn.relu(norm(conv(jax.nn.silu(norm(conv(x + 3))))) + x)


def step(function):
    return jax.value_and_grad(lambda *a: jnp.sin(function(*a)).sum(), range(3))


@pytest.fixture
def data(rng):
    return [normal(rng, shape) for shape in ((8, 64, 64, 8), (1, 1, 8, 8), (8,))]


@pytest.mark.parametrize(
    "layer", [linen.BatchNorm(False), linen.GroupNorm(2)], ids=["batch", "group"]
)
@pytest.mark.parametrize("spec", [P("data"), P(None, "data")], ids=["examples", "space"])
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_only_small_arrays_are_exchanged(calls, data, kind, spec, layer):
    with on_cpu():
        expected = jax.jit(step(lambda *a: block(layer, *a)))(*data)
    mesh = make_mesh(kind, data=4)
    placed = place(mesh, data, (spec, P(), P()))
    with jax.set_mesh(mesh):
        compiled = (
            jax.jit(step(jcc.accelerate(lambda *a: block(layer, *a)))).lower(*placed).compile()
        )
        close(jax.device_get(compiled(*placed)), jax.device_get(expected), 1e-3)
    summing = [call for call in calls if re.search("sum|moments", call.get("region", ""))]
    assert {math.prod(call.get("shape") or call["y"]) for call in summing} == {data[0].size // 4}
    assert max(size for _, size in collectives(compiled)) <= 2 * 8 * 8


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_group_may_span_sharded_channels(calls, data, kind):
    def norm(x, scale):
        centred = x - x.mean((1, 2, 3), keepdims=True)
        deviation = jnp.sqrt((centred**2).mean((1, 2, 3), keepdims=True))
        return centred / deviation * scale[None, None, None]

    x, _, scale = data
    x = x + scale
    with on_cpu():
        expected = jax.jit(norm)(x, scale)
    mesh = make_mesh(kind, data=2)
    with jax.set_mesh(mesh):
        got = jax.jit(jcc.accelerate(norm))(
            *place(mesh, (x, scale), (P(None, None, None, "data"), P("data")))
        )
    close(jax.device_get(got), jax.device_get(expected))
    assert calls
    assert all("moments" in call["region"] for call in calls)


def test_statistics_are_pooled_over_the_axis_of_a_shard_map(calls, data):
    with on_cpu():
        expected = jax.jit(step(lambda *a: block(linen.BatchNorm(False), *a)))(*data)
    specs, layer = (P("data"), P(), P()), linen.BatchNorm(False, axis_name="data")
    mapped = jax.shard_map(lambda *a: block(layer, *a), in_specs=specs, out_specs=specs[0])
    mesh = make_mesh(EXPLICIT, data=4)
    with jax.set_mesh(mesh):
        got = jax.jit(step(jcc.accelerate(mapped)))(*place(mesh, data, specs))
    close(jax.device_get(got), jax.device_get(expected), 1e-3)
    assert sum("sum" in call.get("region", "") for call in calls) >= 3


@pytest.mark.parametrize("batch", ["8", "n"])
def test_export(data, batch):
    def function(x, w, scale):
        return block(linen.GroupNorm(2), x, w, scale)

    shapes = jax.export.symbolic_args_specs(data, [f"{batch}, ...", "...", "..."])
    export = jax.export.export(
        jax.jit(step(jcc.accelerate(function))),
        platforms=("cpu", "cuda"),
        disabled_checks=jcc.export_checks(),
    )
    exported = jax.export.deserialize(export(*shapes).serialize())
    assert ("norm_sums" in exported.mlir_module()) == (batch == "8")
    with on_cpu():
        expected = jax.device_get(jax.jit(step(function))(*data))
    close(exported.call(*data), expected, 1e-3)
