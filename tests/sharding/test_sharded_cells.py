"""Regions that go by cells, on meshes of CPU devices under the CUDA lowering."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import jax_cudnn_conv as jcc

from ..helpers.cell_blocks import BETWEEN, draw, two_layers
from ..helpers.norms import close
from ..helpers.support import collectives, on_cpu
from .test_sharding import AUTO, EXPLICIT, make_mesh, place

pytestmark = [pytest.mark.usefixtures("exact"), pytest.mark.jax_range]


def step(function):
    return jax.value_and_grad(lambda *a: jnp.sin(function(*a)).sum(), range(3))


@pytest.mark.parametrize(
    ("kind", "spec", "name", "is_ours"),
    [
        (AUTO, P("data"), "layer norm", True),
        (AUTO, P(None, "data"), "rms norm", True),
        (AUTO, P("data"), "max by reshape", False),
        (EXPLICIT, P("data"), "layer norm", True),
        (EXPLICIT, P("data"), "max pool", True),
        (EXPLICIT, P("data"), "wrap", True),
        (EXPLICIT, P(None, "data"), "rms norm", False),
    ],
)
def test_each_device_takes_its_own_cells(calls, rng, kind, spec, name, is_ours):
    between, instruction, _ = BETWEEN[name]
    block, data = partial(two_layers, between), draw(rng, shape=(4, 56, 52, 24))
    with on_cpu():
        expected = jax.jit(step(block))(*data)
    mesh = make_mesh(kind, data=2)
    placed = place(mesh, data, (spec, P(), P()))
    with jax.set_mesh(mesh):
        compiled = jax.jit(step(jcc.accelerate(block))).lower(*placed).compile()
        close(jax.device_get(compiled(*placed)), jax.device_get(expected), 1e-3)
    assert any(instruction in call.get("region", "") for call in calls) == is_ours
    assert max(size for _, size in collectives(compiled)) <= data[1].size


def test_sharded_channels_are_reduced_whole(calls, rng):
    norm, (x, _, scale) = BETWEEN["layer norm"][0], draw(rng)
    mesh = make_mesh(AUTO, data=2)
    with jax.set_mesh(mesh):
        got = jax.jit(jcc.accelerate(norm))(
            *place(mesh, (x, scale), (P(None, None, None, "data"), P("data")))
        )
    with on_cpu():
        close(jax.device_get(got), jax.jit(norm)(x, scale))
    assert [call["shape"] for call in calls] == [[*x.shape]]
