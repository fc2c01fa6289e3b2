"""What `accelerate` takes in, on meshes of CPU devices under the CUDA lowering."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen
from jax import lax
from jax.sharding import PartitionSpec as P

from jax_cudnn_conv import accelerate, explain

from ..helpers.support import assert_close, channels_last, collectives, normal, on_cpu
from .test_sharding import AUTO, EXPLICIT, make_mesh, place

pytestmark = [pytest.mark.usefixtures("exact", "calls"), pytest.mark.jax_range]


def block(x, w, bias, embedding):
    x = jnp.pad(x.repeat(2, 1).repeat(2, 2), ((0, 0), (0, 0), (1, 1), (0, 0)))
    y = lax.conv_general_dilated(x, w, (1, 1), ((1, 1), (0, 0)), None, None, channels_last(2))
    y = jax.nn.relu(y + bias[None, None, None] + embedding[:, None, None])
    return linen.max_pool(y, (3, 3), (2, 2), "SAME")


def step(wrap):
    return jax.value_and_grad(lambda *a: jnp.sin(wrap(block)(*a)).sum(), range(4))


@pytest.mark.parametrize(
    ("kind", "spec"),
    [(AUTO, P("data")), (EXPLICIT, P("data")), (AUTO, P(None, "data")), ("manual", P("data"))],
)
def test_a_block_of_them_all(rng, kind, spec):
    data = [normal(rng, shape) / 2 for shape in ((8, 8, 6, 4), (3, 3, 4, 8), (8,), (8, 8))]
    with on_cpu():
        expected = jax.jit(step(lambda f: f))(*data)
    specs, wrap = (spec, P(), P(), P(spec[0])), accelerate
    if kind == "manual":
        wrap = lambda f: accelerate(jax.shard_map(f, in_specs=specs, out_specs=spec))  # noqa: E731
    mesh = make_mesh(EXPLICIT if kind == "manual" else kind, data=4)
    placed = place(mesh, data, specs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(step(wrap)).lower(*placed).compile()
        assert_close(jax.device_get(compiled(*placed)), expected)
        report = explain(wrap(block), *placed)
    assert len(report[0].taken_in) == 2
    assert report[0].epilogue == "bias, bias for each example, relu"
    assert [found.taken for found in report.neighbours] == [True]
    assert {kind for kind, _ in collectives(compiled)} <= {"all-reduce", "collective-permute"}


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("by_gather", [False, True])
def test_upsampling_along_an_explicit_axis(rng, by_gather, stride):
    def layer(x, w):
        if by_gather:
            x = jax.image.resize(x, (2, 8, 12, 4), "nearest")
        else:
            x = lax.broadcast_in_dim(x, (2, 8, 2, 6, 4), (0, 1, 3, 4)).reshape(2, 16, 6, 4)
        return lax.conv_general_dilated(x, w, (stride, 1), "SAME", None, None, channels_last(2))

    data = normal(rng, (2, 8, 6, 4)), normal(rng, (3, 3, 4, 8))
    with on_cpu():
        expected = layer(*data)
    mesh = make_mesh(EXPLICIT, data=2)
    placed = place(mesh, data, (P("data") if by_gather else P(None, "data"), P()))
    with jax.set_mesh(mesh):
        assert_close(jax.device_get(jax.jit(accelerate(layer))(*placed)), expected)
        assert bool(explain(accelerate(layer), *placed)[0].taken_in) == (stride == 1 and by_gather)
