"""Meshes of CPU devices, under the CUDA lowering."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_conv as jcc

from ..helpers.reference import Conv
from ..helpers.support import (
    assert_close,
    collectives,
    drop_in,
    lower_for_cuda,
    normal,
    tensors,
    three_passes,
)
from ..helpers.sweeps import seeds

pytestmark = [pytest.mark.usefixtures("exact"), pytest.mark.jax_range]

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
both_kinds = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["automatic", "explicit"])

CASE = Conv((12, 6, 9, 12), (3, 2, 12, 24), (2, 1), ((1, 0), (1, 2)))
GROUPED = Conv((12, 6, 9, 24), (3, 2, 2, 36), (2, 1), ((1, 0), (1, 2)), groups=12)
DATA, BY_OUTPUT = P("data"), P(None, None, None, "model")
BOTH = P("data", None, None, "model")


def make_mesh(kinds, **sizes):
    kinds = kinds if isinstance(kinds, tuple) else (kinds,) * len(sizes)
    shape = tuple(sizes.values())
    devices = np.reshape(jax.devices("cpu")[: math.prod(shape)], shape)
    return jax.sharding.Mesh(devices, tuple(sizes), kinds)


def place(mesh, arrays, specs):
    return [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)]


def layer(case, **kwargs):
    geometry = {"strides": case.strides, "padding": case.padding, "groups": case.groups}
    return partial(jcc.cudnn_conv2d, **geometry, **kwargs)


def run_sharded(fn, mesh, data, specs, out_specs):
    placed = place(mesh, data, specs)
    out = tuple(NamedSharding(mesh, spec) for spec in out_specs)
    compiled = jax.jit(fn, out_shardings=out).lower(*placed).compile()
    return [np.asarray(result) for result in compiled(*placed)], collectives(compiled)


def check_passes(rng, case, mesh, x, w, y):
    data = tensors(rng, case)
    results, moved = run_sharded(three_passes(layer(case)), mesh, data, (x, w, y), (y, x, w))
    assert_close(results, case.passes(*data))
    return moved


def shards(calls):
    """The batch, the input channels and the output channels of each pass."""
    return {(call["pass"], call["x"][0], call["x"][-1], call["y"][-1]) for call in calls}


def every_pass(*sizes):
    return {(name, *sizes) for name in ("fprop", "dgrad", "wgrad")}


@both_kinds
@pytest.mark.parametrize("case", [CASE, GROUPED], ids=["dense", "grouped"])
def test_a_split_batch_needs_one_sum_and_no_more(rng, calls, kind, case):
    moved = check_passes(rng, case, make_mesh(kind, data=4), DATA, P(), DATA)
    assert moved == {("all-reduce", math.prod(case.w)): 1}
    assert shards(calls) == every_pass(3, case.x[-1], case.y[-1])


@pytest.mark.parametrize("kinds", [AUTO, EXPLICIT, (EXPLICIT, AUTO), (AUTO, EXPLICIT)], ids=str)
@pytest.mark.parametrize(("data", "model"), [(2, 3), (3, 4), (2, 2)])
def test_split_output_channels(rng, calls, kinds, data, model):
    moved = check_passes(rng, CASE, make_mesh(kinds, data=data, model=model), DATA, BY_OUTPUT, BOTH)
    dx, dw = math.prod(CASE.x) // data, math.prod(CASE.w) // model
    assert moved == {("all-reduce", dx): 1, ("all-reduce", dw): 1}
    assert shards(calls) == every_pass(12 // data, 12, 24 // model)


@both_kinds
def test_split_input_channels(rng, calls, kind):
    mesh = make_mesh(kind, model=3, data=2)
    moved = check_passes(rng, CASE, mesh, BOTH, P(None, None, "model"), DATA)
    y, dw = math.prod(CASE.y) // 2, math.prod(CASE.w) // 3
    assert moved == {("all-reduce", y): 1, ("all-reduce", dw): 1}
    assert shards(calls) == every_pass(6, 4, 24)


@both_kinds
def test_split_groups_share_nothing(rng, calls, kind):
    assert not check_passes(rng, GROUPED, make_mesh(kind, model=4), *[BY_OUTPUT] * 3)
    assert shards(calls) == every_pass(12, 6, 9)


@both_kinds
@pytest.mark.parametrize("w", [P(None, None, None, "data"), P(None, None, "data")], ids=str)
def test_fsdp_gathers_only_the_kernel(rng, calls, kind, w):
    moved = check_passes(rng, CASE, make_mesh(kind, data=4), DATA, w, DATA)
    assert moved == {("all-gather", math.prod(CASE.w)): 1, ("all-reduce", math.prod(CASE.w)): 1}
    assert shards(calls) == every_pass(3, 12, 24)


@both_kinds
@pytest.mark.parametrize(
    "w", [P(None, None, "data", "model"), P(None, None, None, ("model", "data"))], ids=str
)
def test_fsdp_with_split_output_channels(rng, calls, capfd, kind, w):
    moved = check_passes(rng, CASE, make_mesh(kind, data=2, model=3), DATA, w, BOTH)
    dx, dw = math.prod(CASE.x) // 2, math.prod(CASE.w) // 3
    assert moved == {("all-reduce", dx): 1, ("all-gather", dw): 1, ("all-reduce", dw): 1}
    assert shards(calls) == every_pass(6, 12, 8)
    assert "rematerialization" not in capfd.readouterr().err


@both_kinds
@pytest.mark.parametrize("spec", [P(("b", "a")), P(("a", "c")), P("c"), P("b")], ids=str)
def test_replicas_along_other_axes_are_not_summed(rng, calls, kind, spec):
    moved = check_passes(rng, CASE, make_mesh(kind, a=2, b=3, c=2), spec, P(), spec)
    assert moved == {("all-reduce", math.prod(CASE.w)): 1}
    assert len(shards(calls)) == 3


def random_spec(rng, mesh, shape):
    entries = [[] for _ in shape]
    for name in rng.permutation(mesh.axis_names).tolist():
        axis = rng.choice([0, 0, 1, 2, 3, 3, 4, 4])
        parts = math.prod(mesh.shape[n] for n in (*entries[axis % 4], name))
        if axis < 4 and shape[axis] % parts == 0:
            entries[axis].append(name)
    return P(*(tuple(names) or None for names in entries))


@both_kinds
@pytest.mark.parametrize("seed", seeds(6, 64))
def test_any_sharding_is_right(calls, kind, seed):
    # With an axis of 3, XLA aborts on some plain changes from one explicit sharding to another.
    mesh = make_mesh(kind, a=2, b=3 if kind is AUTO else 2, c=2)
    rng = np.random.default_rng([11, seed])
    dense = Conv((6, 12, 6, 12), (3, 2, 12, 6), (2, 1), ((1, 0), (1, 0)))
    case = (
        CASE,
        GROUPED,
        dense,
        Conv(dense.x, (3, 5, 1, 24), padding=((1, 1), (2, 2)), groups=12),
    )[seed % 4]
    specs = [random_spec(rng, mesh, shape) for shape in (case.x, case.w, case.y)]
    data = tensors(rng, case)
    conv = layer(case, out_sharding=NamedSharding(mesh, specs[2]) if kind is EXPLICIT else None)
    results, _ = run_sharded(three_passes(conv), mesh, data, specs, (specs[2], *specs[:2]))
    assert_close(results, case.passes(*data))


SAME = Conv((4, 8, 6, 12), (3, 3, 12, 12), padding=((1, 1), (1, 1)))


@both_kinds
@pytest.mark.parametrize(
    "case",
    [
        SAME,
        Conv((2, 12, 8, 4), (5, 2, 2, 6), (2, 1), ((1, 2), (0, 1)), groups=2),
        Conv((1, 12, 8, 4), (3, 2, 4, 6), (1, 2), ((6, 0), (0, 0)), (3, 1)),
        Conv((1, 12, 8, 4), (2, 3, 4, 6), (3, 1), ((-1, 0), (1, 1))),
        Conv((1, 6, 8, 4), (4, 3, 4, 6), padding=((2, 2), (1, 1)), spread=(2, 1)),
    ],
    ids=["same", "strided", "causal", "cropped", "transposed"],
)
def test_split_space_exchanges_only_borders(rng, calls, kind, case):
    tiles, data = P(None, "rows", "columns"), tensors(rng, case)
    passes, mesh = three_passes(drop_in(case)), make_mesh(kind, columns=2, rows=2)
    results, moved = run_sharded(passes, mesh, data, (tiles, P(), tiles), (tiles, tiles, P()))
    assert_close(results, case.passes(*data))
    assert {kind for kind, _ in moved} == {"collective-permute", "all-reduce"}
    assert moved["all-reduce", math.prod(case.w)] == 1
    assert len(calls) == 3
    assert all(4 * math.prod(c["y"]) in (math.prod(case.y), math.prod(case.x)) for c in calls)


@both_kinds
def test_space_whose_shards_do_not_line_up_is_gathered(rng, calls, kind):
    rows, valid = P(None, "rows"), Conv(SAME.x, SAME.w)
    moved = check_passes(rng, valid, make_mesh(kind, rows=2), rows, P(), P())
    assert ("all-gather", math.prod(valid.x)) in moved
    assert len(calls) == 3


def fused_step(block):
    def step(*operands):
        y, pullback = jax.vjp(block, *operands)
        return y, *pullback(y)

    return step


def plain_block(x, w, bias, residual):
    layout = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout)
    return jax.nn.relu(y + bias.reshape(1, 1, 1, -1) + residual)


def our_block(x, w, bias, residual):
    return jcc.cudnn_conv2d(x, w, bias, residual=residual, activation="relu")


def fused_data(rng):
    return [normal(rng, shape) for shape in ((4, 8, 6, 16), (3, 3, 16, 16), (16,), (4, 8, 6, 16))]


@both_kinds
@pytest.mark.parametrize("block", [our_block, jcc.accelerate(plain_block)], ids=["ours", "lax"])
def test_a_fused_layer_stays_fused_and_split(rng, calls, kind, block):
    data, specs = fused_data(rng), (DATA, P(), P(), DATA)
    with jax.default_matmul_precision("default"):  # Only tensor cores take an epilogue.
        step = fused_step(block)
        results, moved = run_sharded(step, make_mesh(kind, data=4), data, specs, (DATA, *specs))
    assert_close(results, fused_step(plain_block)(*data))
    assert moved == {("all-reduce", 3 * 3 * 16 * 16): 1, ("all-reduce", 16): 1}
    assert any(c["x"][0] == 1 and re.search("whole.*max", c.get("region", "")) for c in calls)


@both_kinds
@pytest.mark.parametrize(
    "specs",
    [
        (DATA, BY_OUTPUT, P("model"), BOTH),
        (DATA, BY_OUTPUT, P(), DATA),
        (BOTH, P(None, None, "model"), P(), DATA),
        (DATA, P(), P("model"), P()),
    ],
    ids=["outputs", "whole terms", "inputs", "bias alone"],
)
def test_an_epilogue_follows_the_sum(rng, calls, kind, specs):
    data, mesh = fused_data(rng), make_mesh(kind, data=2, model=2)
    with jax.default_matmul_precision("default"):
        results, _ = run_sharded(fused_step(our_block), mesh, data, specs, (P(), *specs))
    assert_close(results, fused_step(plain_block)(*data))
    assert {call["pass"] for call in calls if call["x"][0] == 2} == {"fprop", "dgrad", "wgrad"}


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("rest", [None, EXPLICIT, AUTO], ids=str)
def test_shard_map(rng, calls, rest, check_vma):
    """`rest` is the kind of a second axis, which shard_map does not take over."""
    mesh = make_mesh((EXPLICIT, rest), data=2, model=3) if rest else make_mesh(EXPLICIT, data=2)
    conv = jax.shard_map(
        layer(CASE), mesh=mesh, in_specs=(DATA, P()), out_specs=DATA, axis_names={"data"},
        check_vma=check_vma,
    )  # fmt: skip
    w, y = (BY_OUTPUT, BOTH) if rest else (P(), DATA)
    data = tensors(rng, CASE)
    results, moved = run_sharded(three_passes(conv), mesh, data, (DATA, w, y), (y, DATA, w))
    assert_close(results, CASE.passes(*data))
    outputs = 8 if rest else 24
    assert shards(calls) == (set() if rest is AUTO else every_pass(6, 12, outputs))
    assert moved["all-reduce", math.prod(CASE.w[:-1]) * outputs] == 1
    assert rest or len(moved) == 1


def test_shardings_that_only_jit_knows(rng, calls):
    mesh, data = make_mesh(AUTO, data=4), tensors(rng, CASE)
    shardings = [NamedSharding(mesh, spec) for spec in (DATA, P(), DATA)]
    compiled = jax.jit(three_passes(layer(CASE)), in_shardings=shardings).lower(*data).compile()
    assert_close(compiled(*data), CASE.passes(*data))
    assert collectives(compiled) == {("all-reduce", math.prod(CASE.w)): 1}
    assert shards(calls) == every_pass(3, 12, 24)


@both_kinds
def test_a_scanned_model_under_set_mesh(rng, calls, kind):
    def loss(conv, kernels, x):
        block = jax.checkpoint(lambda x, w: (jnp.tanh(conv(x, w)), None))
        return jnp.sum(jax.lax.scan(block, x, kernels)[0] ** 2)

    data = normal(rng, (3, *SAME.w)) / 10, normal(rng, SAME.x)
    expected = jax.grad(partial(loss, drop_in(SAME)))(*data)
    calls.clear()
    with jax.set_mesh(mesh := make_mesh(kind, data=4)):
        step = jax.grad(partial(loss, jcc.cudnn_conv2d))
        results, moved = run_sharded(lambda *a: (step(*a),), mesh, data, (P(), DATA), (P(),))
    assert_close(results[0], expected)
    assert moved == {("all-reduce", math.prod(SAME.w)): 1}
    assert shards(calls) == every_pass(1, 12, 12)


@both_kinds
def test_per_example_gradients_stay_with_their_examples(rng, calls, kind):
    x, w, dy = tensors(rng, CASE)

    def gradients(x, w, dy):
        return (jax.vmap(lambda x, dy: jax.vjp(partial(layer(CASE), x), w)[1](dy)[0])(x, dy),)

    mesh = make_mesh(kind, data=4)
    (dw,), moved = run_sharded(gradients, mesh, (x, w, dy), (DATA, P(), DATA), (DATA,))
    one = Conv((1, *CASE.x[1:]), CASE.w, CASE.strides, CASE.padding)
    assert_close(dw, np.stack([one.passes(x[[i]], w, dy[[i]])[2] for i in range(12)]))
    assert not moved
    assert any(call["members"] * call["x"][-1] == 3 * 12 for call in calls)


@pytest.mark.parametrize("mapped", ["x", "w"])
def test_vmap_keeps_an_inner_axis_split(rng, calls, mapped):
    data = dict(zip("xw", tensors(rng, CASE), strict=False))
    specs = {"x": DATA, "w": BY_OUTPUT}
    expected = np.stack([CASE.forward(**data), -CASE.forward(**data)])
    data[mapped], specs[mapped] = np.stack([data[mapped], -data[mapped]]), P(None, *specs[mapped])
    conv = jax.vmap(layer(CASE), [0 if role == mapped else None for role in "xw"])
    mesh = make_mesh(EXPLICIT, data=3, model=4)
    (y,), moved = run_sharded(
        lambda *a: (conv(*a),), mesh, data.values(), specs.values(), (P(None, *BOTH),)
    )
    assert_close(y, expected)
    assert not moved


@pytest.mark.parametrize("entry", ["function", "drop-in"])
def test_out_sharding(rng, entry):
    mesh, data = make_mesh(EXPLICIT, model=4), tensors(rng, CASE)
    conv = (layer if entry == "function" else drop_in)(CASE, out_sharding=BY_OUTPUT)
    with jax.set_mesh(mesh):
        y, dx, dw = jax.jit(three_passes(conv))(*place(mesh, data, (P(), BY_OUTPUT, BY_OUTPUT)))
    assert y.sharding.spec == dw.sharding.spec == BY_OUTPUT
    assert_close([np.asarray(a) for a in (y, dx, dw)], CASE.passes(*data))


def test_an_unreduced_operand_is_refused():
    sharding = NamedSharding(make_mesh(EXPLICIT, data=4), P(unreduced={"data"}))
    x, w = jax.ShapeDtypeStruct(CASE.x, "float32", sharding=sharding), np.ones(CASE.w, "float32")
    with jax.set_mesh(sharding.mesh), pytest.raises(NotImplementedError, match="unreduced"):
        jax.jit(layer(CASE)).trace(x, w)


@both_kinds
def test_an_abstract_mesh_lowers_for_cuda(kind):
    mesh = AbstractMesh((64,), ("data",), (kind,))
    x = jax.ShapeDtypeStruct((128, 8, 8, 16), "float16", sharding=NamedSharding(mesh, DATA))
    w = jax.ShapeDtypeStruct((3, 3, 16, 16), "float16", sharding=NamedSharding(mesh, P()))
    program = lower_for_cuda(three_passes(jcc.cudnn_conv2d), x, w, x)
    assert program.count("@CustomSPMDPartitioning" if kind is AUTO else "@jax_cudnn_conv") == 3
    assert "stablehlo.convolution" not in program


@both_kinds
def test_a_compiled_program_can_be_serialised(calls, rng, kind):
    mesh, data = make_mesh(kind, data=4), tensors(rng, CASE)
    placed = place(mesh, data, (DATA, P(), DATA))
    compiled = jax.jit(three_passes(layer(CASE))).lower(*placed).compile()
    stored, devices = serialize_executable.serialize(compiled), list(mesh.devices.flat)
    loaded = serialize_executable.deserialize_and_load(*stored, "cpu", devices)
    assert_close(loaded(*placed), CASE.passes(*data))
    assert {call["x"][0] for call in calls} == {3}
