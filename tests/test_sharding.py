"""Meshes, on CPU devices."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_conv as jcc

from .reference import Conv
from .support import assert_close, drop_in, lower_for_cuda, tensors, three_passes

CASE = Conv((8, 6, 9, 4), (3, 2, 4, 8), (2, 1), ((1, 0), (1, 2)))
SPECS = (P("data"), P(), P("data"))
passes = three_passes(drop_in(CASE))


def make_mesh(axis_type):
    return jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))


def place(mesh, arrays, specs=SPECS):
    return [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)]


def test_shard_map_sums_the_weight_gradient_once_and_keeps_the_handler(rng):
    mesh, data = make_mesh(AxisType.Explicit), tensors(rng, CASE)
    mapped = jax.shard_map(passes, mesh=mesh, in_specs=SPECS, out_specs=(P("data"), P("data"), P()))
    assert_close(jax.jit(mapped)(*place(mesh, data)), CASE.passes(*data))
    program = lower_for_cuda(mapped, *place(mesh, data))
    assert program.count("custom_call @jax_cudnn_conv") == 3
    assert program.count("stablehlo.all_reduce") == 1


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batch_is_not_gathered(rng, axis_type):
    mesh, data = make_mesh(axis_type), tensors(rng, CASE)
    sharded = place(mesh, data)
    y, dx, dw = jax.jit(passes)(*sharded)
    assert_close((y, dx, dw), CASE.passes(*data))
    assert y.sharding.spec[0] == dx.sharding.spec[0] == "data"
    assert "all-gather" not in jax.jit(passes).lower(*sharded).compile().as_text()
    # XLA could only partition the custom call by gathering its operands.
    assert "custom_call @jax_cudnn_conv" not in lower_for_cuda(passes, *sharded)


@pytest.mark.parametrize("entry", ["function", "drop-in"])
def test_out_sharding(rng, entry):
    mesh, data = make_mesh(AxisType.Explicit), tensors(rng, CASE)
    by_channel = P(None, None, None, "data")

    def function(x, w):
        geometry = {"strides": CASE.strides, "padding": CASE.padding}
        return jcc.cudnn_conv2d(x, w, out_sharding=by_channel, **geometry)

    conv = function if entry == "function" else drop_in(CASE, out_sharding=by_channel)
    with jax.set_mesh(mesh):
        y, dx, dw = jax.jit(three_passes(conv))(*place(mesh, data, (P(), by_channel, by_channel)))
    assert y.sharding.spec == dw.sharding.spec == by_channel
    assert_close([np.asarray(a) for a in (y, dx, dw)], CASE.passes(*data))
