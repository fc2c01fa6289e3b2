"""Every rewrite against the reference. On a GPU the handler runs the inner problem. Elsewhere lax
does, through the same lowering rule."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_conv as jcc
from jax_cudnn_conv import _native
from jax_cudnn_conv._conv.choice import candidates

from ..helpers.drawn_rewrites import problem_of
from ..helpers.non_finite import check_non_finite, references, spoil
from ..helpers.random_cases import random_case
from ..helpers.reference import Conv
from ..helpers.support import (
    assert_close,
    check_passes,
    drop_in,
    lower_for_cuda,
    passes_in,
    regions,
    run,
    tensors,
    three_passes,
)
from ..helpers.sweeps import grid, seeds

DTYPES = ["float32", "bfloat16", "float16"]
SEEDS = seeds(3, 40, "REWRITE_CASES")
KERNEL_SHAPE = r"\bw = dense<\[([\d, ]+)\]>"
KINDS = {
    "patches": lambda r: "patches" in str(r),
    "subsample": lambda r: "subsample" in str(r),
    "space to depth": lambda r: str(r) == "space to depth",
    "pad": lambda r: str(r) == "pad channels",
}


def case_for(kind, rng, dtype):
    """A random layer for which the forward pass has a rewrite of that kind."""
    dtype = jnp.dtype(dtype)
    while True:
        case = random_case(rng, int(rng.integers(1, 3)) if kind == "subsample" else None)
        problem = problem_of(case, dtype)
        if not problem.is_empty and any(map(KINDS[kind], candidates(problem, dtype))):
            return case


@grid(seed=SEEDS, kind=KINDS)
def test_random_rewrites(force, kind, seed):
    rng = np.random.default_rng([seed, len(kind)])
    dtype = DTYPES[seed % 3]
    case, chosen = case_for(kind, rng, dtype), force(KINDS[kind], seed)
    check_passes(rng, case, dtype)
    assert any(chosen)


@grid(seed=SEEDS, kind=KINDS)
def test_no_rewrite_spreads_a_nan(force, kind, seed):
    rng = np.random.default_rng([seed, len(kind), 1])
    case = case_for(kind, rng, "float16")
    while max(case.spread) > 1 or np.min(case.padding) < 0 or case.groups > 1:
        case = case_for(kind, rng, "float16")
    chosen = force(KINDS[kind], seed)
    x, w, dy = tensors(rng, case, "float16")
    data = spoil(rng, x), w, spoil(rng, dy)
    results = run(three_passes(drop_in(case)), *data)
    for result, reference in zip(results, references(case, *data), strict=True):
        check_non_finite(np.asarray(result), *reference)
    assert all(chosen)


@pytest.mark.parametrize(("outputs", "is_fused"), [(8, True), (5, False)])
def test_an_epilogue_stays_in_the_call_unless_the_result_is_cropped(force, rng, outputs, is_fused):
    case = Conv((2, 6, 32, 3), (3, 4, 3, outputs), (3, 4))
    chosen = force(lambda r: "patches, pad" in str(r) and r.inner.out_channels == 8)
    x, w, residual = tensors(rng, case, "float16")
    bias = residual[0, 0, 0]

    @jcc.accelerate
    def layer(x, w, residual):
        return jax.nn.relu(drop_in(case)(x, w) + bias[None, None, None] + residual)

    assert_close(run(layer, x, w, residual), np.maximum(case.forward(x, w) + bias + residual, 0))
    assert chosen
    assert all(chosen)
    with jcc.options(fallback="error"):
        assert bool(regions(layer, x, w, residual)) == is_fused


@grid(whole_mesh=[True, False], kind=[*KINDS, "stack"])
def test_under_shard_map_the_weight_gradient_is_summed_once(force, calls, rng, kind, whole_mesh):
    window = {"patches": (2, 3), "subsample": (1, 1), "space to depth": (3, 6)}.get(kind, (3, 5))
    groups = 1 if kind == "space to depth" else 2
    case = Conv((8, 8, 18, 4 * groups), (*window, 4, 8), (2, 3), ((0, 0), (3, 0)), groups=groups)
    chosen = force(KINDS.get(kind, KINDS["pad"]), stack=True)
    passes, data = three_passes(drop_in(case)), tensors(rng, case)
    expected = case.passes(*data)
    if kind == "stack":
        passes = jax.vmap(passes, -1, -1)
        data = [np.stack([a, -a], -1) for a in data]
        expected = [np.stack([e, e], -1) for e in expected]
    mesh = jax.make_mesh(
        (4, 1), ("data", "idle"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu")[:4]
    )
    specs = (P("data"), P(), P("data"))
    mapped = jax.shard_map(
        passes, mesh=mesh, in_specs=specs, out_specs=(P("data"), P("data"), P()),
        axis_names={"data", "idle"} if whole_mesh else {"data"},
    )  # fmt: skip
    placed = [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(data, specs, strict=True)]
    lowered = jax.jit(mapped).lower(*placed)
    assert_close(lowered.compile()(*placed), expected)
    assert lowered.as_text().count("stablehlo.all_reduce") == 1
    assert len(chosen) == 3
    assert sum(map(bool, chosen)) >= 2


def ensemble(rng, case, members, dtype):
    each = [tensors(rng, case, dtype) for _ in range(members)]
    return [np.stack(arrays) for arrays in zip(*each, strict=True)]


def reference_for_each(case, data):
    each = [case.passes(*member) for member in zip(*data, strict=True)]
    return [np.stack(arrays) for arrays in zip(*each, strict=True)]


@pytest.mark.parametrize("members", [2, 9])
@pytest.mark.parametrize(
    ("kind", "case"),
    [
        (None, Conv((3, 9, 12, 64), (3, 3, 64, 40), (2, 1), ((0, 1), (1, 1)))),
        (None, Conv((3, 9, 12, 8), (3, 3, 1, 8), None, ((1, 1), (1, 1)), groups=8)),
        ("patches", Conv((2, 12, 14, 4), (2, 3, 4, 8), (2, 3), ((0, 0), (1, 0)))),
        ("pad", Conv((2, 30, 12), (3, 3, 20), groups=4)),
    ],
)
def test_stacks(force, rng, members, kind, case):
    chosen = force(KINDS.get(kind, lambda _: False), stack=True)
    data = ensemble(rng, case, members, "float16")
    assert_close(run(jax.vmap(three_passes(drop_in(case))), *data), reference_for_each(case, data))
    assert chosen
    assert all(name.startswith(f"stack of {members}") for name in chosen)


@pytest.mark.gpu
def test_stacks_replay_in_a_cuda_graph(force, rng, exact):
    force(lambda _: False, stack=True)
    case = Conv((2, 6, 10, 16), (3, 3, 16, 16), padding=((1, 1), (1, 1)))

    @jax.jit
    @jax.vmap
    def chain(x, w):
        for _ in range(12):
            x = jcc.cudnn_conv2d(x, w)
        return x

    with jcc.options(fallback="error"):
        for _ in range(4):
            x, w, _ = ensemble(rng, case, 8, "float32")
            expected, w = x, w / 12
            for _ in range(12):
                expected = np.stack([case.forward(*m) for m in zip(expected, w, strict=True)])
            assert_close(chain(x, w), expected)
        assert jcc.explain(chain, x, w)[0].rewrite == "stack of 8"


@pytest.mark.gpu
def test_a_stack_is_tuned_and_runs_under_the_profiler(force, rng, tmp_path):
    force(lambda _: False, stack=True)
    case = Conv((2, 7, 10, 16), (3, 3, 16, 24))
    data = ensemble(rng, case, 6, "float16")
    layer, expected = jax.jit(jax.vmap(drop_in(case))), reference_for_each(case, data)[0]
    arrays = jax.device_put(data[:2])
    with jax.profiler.trace(tmp_path):
        for _ in range(8):
            assert_close(np.array(layer(*arrays)), expected)
    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    lines = [line for plane in profile.planes if "GPU" in plane.name for line in plane.lines]
    assert sum(1 for line in lines for _ in line.events) >= 8 * 6


def test_the_native_module_cannot_launch_a_graph():
    """Under a profiler that can corrupt memory, and only XLA knows when there is one."""
    code = Path(_native.__file__).read_bytes()
    assert (b"cuLaunchKernel" in code, b"cuGraphLaunch" in code) == (True, False)


@grid(mapped=["x w y", "x y", "w y"], width=[2, 4, 6])
def test_a_nan_stays_in_its_member(rng, width, mapped):
    case = Conv((2, 6, 16, 2 * width), (3, 3, width, 2 * width), None, ((1, 1), (1, 1)), groups=2)
    check_that_a_nan_stays_in_its_member(rng, case, mapped)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "groups"), [(2, 1), (3, 1), (4, 1), (8, 1), (1, 4)])
@pytest.mark.parametrize(
    ("dtype", "precision"), [("float16", None), ("float32", None), ("float32", "highest")]
)
def test_a_nan_stays_in_a_member_that_cudnn_could_merge(rng, width, groups, dtype, precision):
    case = Conv((2, 6, 16, groups * width), (3, 3, width, groups * width), groups=groups)
    with jcc.options(engine="cudnn"), jax.default_matmul_precision(precision):
        check_that_a_nan_stays_in_its_member(rng, case, "x w y", dtype)


def check_that_a_nan_stays_in_its_member(rng, case, mapped, dtype="float16"):
    # Values that float16 holds are exact in TF32 too, so one tolerance serves every precision.
    data = [array.astype(dtype) for array in ensemble(rng, case, 4, "float16")]
    axes = [0 if role in mapped else None for role in "xwy"]
    for array, axis in zip(data, axes, strict=True):
        if axis is None:
            array[:] = array[0]
        else:
            array[1].flat[::7] = np.nan
    arguments = [
        array[0] if axis is None else array for array, axis in zip(data, axes, strict=True)
    ]
    results = run(jax.vmap(three_passes(drop_in(case)), axes), *arguments)
    others = [0, 2, 3]
    expected = reference_for_each(case, [array[others] for array in data])
    assert_close([np.asarray(result)[others] for result in results], expected)


def program(case, dtype="bfloat16"):
    shapes = (jax.ShapeDtypeStruct(shape, dtype) for shape in (case.x, case.w, case.y))
    return lower_for_cuda(three_passes(drop_in(case)), *shapes)


def kernel_shapes(text):
    shapes = re.findall(KERNEL_SHAPE, text)
    assert len(shapes) == 3
    return [tuple(map(int, shape.split(","))) for shape in shapes]


def is_rewritten(case, **options):
    with jcc.options(fallback="error", **options):
        return [shape != (case.w[-1], *case.w[:-1]) for shape in kernel_shapes(program(case))]


SAME = ((1, 1), (1, 1))
PAYING = {
    "patches": Conv((32, 224, 224, 3), (14, 14, 3, 1024), (14, 14)),
    "ragged": Conv((16, 40, 48, 250), (3, 3, 250, 250), None, SAME),
}


@pytest.mark.parametrize("name", PAYING)
def test_the_rule_rewrites_what_pays_unless_told_not_to(name):
    assert all(is_rewritten(PAYING[name]))
    assert not any(is_rewritten(PAYING[name], rewrites=False))
    assert "scatter" not in program(PAYING[name])


@pytest.mark.parametrize(
    "case",
    [
        Conv((64, 40, 48, 128), (3, 3, 128, 256), None, SAME),
        Conv((64, 40, 48, 96), (3, 3, 1, 96), None, SAME, groups=96),
        Conv((8, 500, 700, 1), (5, 5, 1, 1)),
        Conv((2, 8, 9, 3), (3, 3, 3, 8)),
        Conv((4, 5000, 64), (601, 64, 64)),
        Conv((8, 150, 190, 3), (5, 5, 3, 48), (2, 2), ((2, 2), (2, 2))),
        Conv((16, 40, 48, 128), (3, 3, 4, 128), None, SAME, groups=32),
    ],
)
def test_the_rule_leaves_alone_what_our_kernels_take_as_it_is(case):
    assert not any(is_rewritten(case))


@pytest.mark.parametrize("batch", [1, 300])
@pytest.mark.parametrize("channels", [3, 4, 8])
@pytest.mark.parametrize("engine", ["auto", "cudnn"])
def test_the_rule_never_leaves_cudnn_members_narrow_enough_to_merge(batch, channels, engine):
    case = Conv((batch, 33, 47, channels), (3, 3, channels, channels))
    shapes = (jax.ShapeDtypeStruct((6, *shape), "float16") for shape in (case.x, case.w))
    with jcc.options(engine=engine):
        text = lower_for_cuda(jax.vmap(drop_in(case)), *shapes)
    outputs, *_, inputs = map(int, re.search(KERNEL_SHAPE, text)[1].split(","))
    assert 'engine = "kernel"' in text or "members = 6 " in text or max(inputs, outputs // 6) >= 16


@pytest.mark.parametrize(
    ("axes", "members"),
    [([0], 3), ([0, 0], 15), ([None], 1), ([None, 0], 5), ([0, None], 3), ([0, None, 0], 21)],
)
def test_accelerate_tells_the_members_of_a_vmap_from_a_layers_own_groups(axes, members):
    """`axes` has the kernel's for each `vmap`, from the innermost out."""

    def layer(x, w):
        return jax.lax.conv_general_dilated(x, w, (1,), "SAME", feature_group_count=8)

    x, w = jnp.ones((2, 32, 20)), jnp.ones((32, 4, 3))
    for axis, size in zip(axes, (3, 5, 7), strict=False):
        layer = jax.vmap(layer, (0, axis))
        x, w = jnp.stack([x] * size), w if axis is None else jnp.stack([w] * size)
    with jcc.options(fallback="error"):
        passes = passes_in(jcc.accelerate(layer), x, w)
    assert [problem.members for _, problem in passes] == [members]


def test_many_taps_in_3d_run_as_a_stack_since_cudnn_takes_such_groups_slowly():
    case = Conv((1, 24, 24, 24, 44), (5, 5, 5, 44, 16))
    shapes = (jax.ShapeDtypeStruct((3, *shape), "bfloat16") for shape in (case.x, case.w))
    with jcc.options(engine="cudnn"):
        assert "members = 3 " in lower_for_cuda(jax.vmap(drop_in(case)), *shapes)


@jcc.options(fallback="error")
def test_the_rule_stacks_large_members_only_and_keeps_to_the_workspace_limit():
    def attributes(members, batch):
        case = Conv((batch, 40, 40, 64), (3, 3, 64, 64), None, SAME)
        shapes = (jax.ShapeDtypeStruct((members, *s), "bfloat16") for s in (case.x, case.w))
        text = lower_for_cuda(jax.vmap(drop_in(case)), *shapes)
        names = ("members", "lanes", "workspace_bytes")
        return [int(re.search(rf"{name} = (\d+)", text)[1]) for name in names]

    assert attributes(200, 1)[:2] == [1, 1]
    members, lanes, workspace = attributes(10, 80)
    assert (members, lanes) == (10, 4)
    with jcc.options(workspace_limit=3 * workspace - 1):
        assert attributes(10, 80) == [10, 2, workspace]


@pytest.mark.gpu
@pytest.mark.parametrize("name", PAYING)
def test_the_rules_own_choices_are_right_and_explained(rng, name):
    case = PAYING[name]
    check_passes(rng, case, "bfloat16")
    report = jcc.explain(three_passes(drop_in(case)), *tensors(rng, case, "bfloat16"))
    assert [bool(entry.rewrite) for entry in report] == [True] * 3
    for entry in report:
        assert f"rewrite: {entry.rewrite}" in str(entry)
        assert entry.engine.startswith(entry.pass_)
