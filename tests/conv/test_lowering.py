"""What a program for CUDA contains. None of this needs a GPU."""

import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv._conv.attributes import TARGET
from jax_cudnn_conv._conv.call import Call
from jax_cudnn_conv._conv.lowering import run_plan
from jax_cudnn_conv._conv.plan import make_plan
from jax_cudnn_conv._conv.primitives import PRIMITIVES

from ..helpers import handler_model
from ..helpers.imagined import planned_for
from ..helpers.random_cases import random_case
from ..helpers.recipes import kernels
from ..helpers.reference import Conv
from ..helpers.support import (
    assert_close,
    drop_in,
    handler_calls,
    lower_for_cuda,
    on_cpu,
    tensors,
    three_passes,
)
from ..helpers.sweeps import grid, seeds

pytestmark = pytest.mark.jax_range

CASE = Conv((2, 12, 10, 16), (3, 3, 16, 24), (2, 2), ((0, 1), (0, 1)))


def workspace(case, rng, dtype="bfloat16"):
    with jcc.options(fallback="error"):
        (call,) = handler_calls(drop_in(case), *tensors(rng, case, dtype)[:2])
    return int(re.search(r"tensor<(\d+)xui8>", call)[1])


@pytest.mark.parametrize("spread", [(1, 1), (2, 2)])
def test_each_pass_is_one_call_without_a_padded_copy(rng, spread):
    case = Conv(
        CASE.x, CASE.w, CASE.strides if spread == (1, 1) else None, CASE.padding, None, spread
    )
    program = lower_for_cuda(three_passes(drop_in(case)), *tensors(rng, case))
    assert sorted(re.findall(r'pass = "(\w+)"', program)) == ["dgrad", "fprop", "wgrad"]
    assert "stablehlo.convolution" not in program
    assert "stablehlo.pad" not in program


@pytest.mark.parametrize(
    ("argument", "default", "exact"),
    [
        (None, None, 0),
        ("high", None, 0),
        ("highest", None, 1),
        (("default", "highest"), None, 1),
        (None, "float32", 1),
        ("default", "highest", 0),
    ],
)
def test_precision_reaches_every_pass(rng, argument, default, exact):
    with jax.default_matmul_precision(default):
        lines = handler_calls(three_passes(drop_in(CASE, precision=argument)), *tensors(rng, CASE))
    assert [f"exact = {exact} :" in line for line in lines] == [True] * 3


@grid(
    case=[Conv((64, 20, 20, 128), (3, 3, 128, 256)), Conv((32, 147, 147, 128), (1, 1, 128, 128))],
    dtype=["bfloat16", "float32"],
)
def test_on_hopper_a_weight_gradient_gets_only_the_workspace_that_its_kernel_can_use(case, dtype):
    shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in (case.x, case.w, case.y)]

    def size_on(capability):
        with planned_for(capability):
            report = jcc.explain(three_passes(drop_in(case)), *shapes)
        return next(entry.on_cuda.workspace_bytes for entry in report if entry.pass_ == "wgrad")

    _, recipes = kernels(case, "wgrad", dtype, family="hopper")
    needs = [132 // recipe["launches"][0]["blocks"] * recipe["split_bytes"] for recipe in recipes]
    assert max(needs) == size_on(90) < min(size_on(80), size_on(None))


def test_workspace_follows_the_problem_and_the_limit(rng):
    large = Conv((16, 64, 80, 64), (3, 3, 64, 64))
    assert workspace(Conv((1, 4, 5, 8), (1, 1, 8, 8)), rng) < 2**20 < workspace(large, rng)
    with jcc.options(workspace_limit=1000):
        assert workspace(large, rng) == 1000


@pytest.mark.parametrize(("dtype", "groups", "batch"), [("float32", 1, 2), ("bfloat16", 6, 16)])
def test_cudnn_has_room_to_copy_float32_and_groups(rng, dtype, groups, batch):
    case = Conv((batch, 60, 64, 144), (3, 3, 144 // groups, 144), groups=groups)
    with jcc.options(rewrites=False, **({"engine": "cudnn"} if groups > 1 else {})):
        size = workspace(case, rng, dtype)
    assert size > (np.prod(case.x) + np.prod(case.y)) * jnp.dtype(dtype).itemsize


@pytest.mark.parametrize(
    "case",
    [
        Conv((200, 400_000, 1), (90, 1, 8)),
        Conv((512, 96, 96, 128), (3, 3, 128, 128)),
        Conv((2, 64, 64, 4096), (3, 3, 64, 4096), groups=64),
        Conv((2048, 256, 256, 3), (2, 1, 3, 5)),
        Conv((8, 256, 256, 64), (1, 1, 64, 3)),
    ],
)
def test_there_is_no_large_workspace_where_a_good_engine_needs_none(case):
    types = [jax.ShapeDtypeStruct(shape, "float32") for shape in (case.x, case.w)]
    with jcc.options(fallback="error"):
        (call,) = handler_calls(drop_in(case), *types)
    assert int(re.search(r"workspace_bytes = (\d+)", call)[1]) < 32 << 20


@pytest.mark.parametrize(
    ("case", "dtype", "reason"),
    [
        (Conv((8, 30, 30, 16), (3, 3, 16, 16)), "float64", "without tensor cores"),
        (Conv((64, 56, 56, 128), (3, 3, 128, 128)), "float32", "without tensor cores"),
        (Conv((16, 30, 30, 512), (3, 3, 128, 512), groups=4), "bfloat16", "with such groups"),
    ],
)
def test_a_pass_with_no_prospect_of_a_gain_is_left_to_xla_unless_that_is_forbidden(
    case, dtype, reason
):
    layer = jcc.accelerate(drop_in(case, precision="highest"))
    with jax.enable_x64(dtype == "float64"):
        types = [jax.ShapeDtypeStruct(shape, dtype) for shape in (case.x, case.w)]
        (entry,) = jcc.explain(layer, *types)
        assert (entry.on_cuda.route, handler_calls(layer, *types)) == ("xla", [])
        assert reason in entry.on_cuda.reason in str(entry)
        with jcc.options(fallback="error"):
            assert len(handler_calls(layer, *types)) == 1


def test_wide_channels_that_fill_no_vectors_are_left_to_xla_where_padding_them_does_not_pay():
    case = Conv((64, 56, 56, 250), (1, 1, 250, 250))
    shapes = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in (case.x, case.w, case.y)]
    with planned_for(90):
        report = jcc.explain(three_passes(drop_in(case)), *shapes)
    (plan,) = (entry.on_cuda for entry in report if entry.pass_ == "wgrad")
    assert plan.route == "xla"
    assert "takes such channels badly" in plan.reason


@pytest.mark.parametrize(("precision", "route"), [("highest", "xla"), ("default", "native")])
def test_xla_needs_no_transposes_for_a_channels_first_volume_without_tensor_cores(precision, route):
    @jcc.accelerate
    def layer(x, w):
        return jax.lax.conv_general_dilated(x, w, (1, 1, 1), "SAME", precision=precision)

    shapes = [jax.ShapeDtypeStruct(s, "float32") for s in [(4, 4, 10, 10, 10), (96, 4, 3, 3, 3)]]
    with planned_for(90):
        (entry,) = jcc.explain(layer, *shapes)
    assert entry.on_cuda.route == route


@pytest.mark.parametrize("rank", [2, 3])
def test_a_channels_first_matrix_product_is_ours_only_where_transposes_can_cancel(rank):
    def layer(x, w):
        return jax.lax.conv(x, w, (1,) * rank, "VALID")

    shapes = (2, 32, *[9] * rank), (32, 32, *[1] * rank)
    types = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
    assert not handler_calls(jcc.accelerate(layer), *types)
    assert len(handler_calls(jcc.accelerate(lambda x, w: layer(layer(x, w), w)), *types)) == 2


@pytest.mark.parametrize(
    "options", [{"norms": False}, {"fusion": False}, {"rewrites": False}, {"autotune": False}]
)
def test_an_option_that_does_not_concern_the_route_leaves_it_alone(options):
    case = Conv((64, 56, 56, 128), (3, 3, 128, 128))
    types = [jax.ShapeDtypeStruct(shape, "float32") for shape in (case.x, case.w)]
    with jcc.options(**options):
        assert not handler_calls(drop_in(case, precision="highest"), *types)
        assert handler_calls(jcc.accelerate(drop_in(case)), *types)


def test_a_tiny_strided_channels_first_layer_of_one_tap_is_left_to_xla():
    shapes = (7, 128, 10, 10), (64, 128, 1, 1), (7, 64, 5, 5)
    types = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
    accelerated = three_passes(jcc.accelerate(lambda x, w: jax.lax.conv(x, w, (2, 2), "VALID")))
    assert not handler_calls(accelerated, *types)
    with jcc.options(fallback="error"):
        assert len(handler_calls(accelerated, *types)) == 3


def test_fallback_is_an_error_on_request_and_only_for_cuda():
    x, w = jnp.ones((1, 4, 5, 2), jnp.int32), jnp.ones((3, 3, 2, 2), jnp.int32)
    assert "stablehlo.convolution" in lower_for_cuda(jcc.cudnn_conv2d, x, w)
    with jcc.options(fallback="error"):
        with pytest.raises(RuntimeError, match=r"fprop of x\(1, 4, 5, 2\).*no int32 convolution"):
            lower_for_cuda(jcc.cudnn_conv2d, x, w)
        with on_cpu():
            assert jcc.cudnn_conv2d(np.asarray(x), np.asarray(w))[0, 1, 1, 0] == 18


@pytest.mark.parametrize("size", [2**31, 2**70])
@pytest.mark.parametrize("name", ["strides", "dilation", "padding"])
def test_a_huge_step_is_refused_by_name(name, size):
    x, w = jnp.ones((1, 4, 3)), jnp.ones((1, 3, 2))
    with pytest.raises(ValueError, match=f"{name} must be"):
        lower_for_cuda(partial(jcc.cudnn_conv1d, **{name: size}), x, w)


def test_the_drop_in_gets_our_forward_pass_too():
    case = Conv((32, 56, 56, 128), (3, 3, 128, 128), None, ((1, 1), (1, 1)))
    shapes = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in (case.x, case.w, case.y))
    assert lower_for_cuda(three_passes(drop_in(case)), *shapes).count("@jax_cudnn_conv(") == 3


def test_a_library_that_fails_to_load_is_reported_on_cuda_only():
    script = """
import importlib.machinery as m, numpy as np, jax
load = m.ExtensionFileLoader.create_module
def fail(self, spec):
    if spec.name == "jax_cudnn_conv._native":
        raise ImportError("version GLIBCXX_9 not found")
    return load(self, spec)
m.ExtensionFileLoader.create_module = fail
jax.config.update("jax_platforms", "cpu")
from jax_cudnn_conv import cudnn_conv1d
x, w = np.ones((1, 5, 2), "f"), np.ones((3, 2, 2), "f")
print(cudnn_conv1d(x, w)[0, 1, 0])
jax.jit(cudnn_conv1d).trace(x, w).lower(lowering_platforms=("cuda",))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == "6.0"
    assert "native library failed to load: version GLIBCXX_9 not found" in result.stderr


def stand_in_for_the_handler(target, results, first, second, **attributes):
    """Does what the attributes say with the reference."""
    assert target == TARGET
    values = {name: np.asarray(value).tolist() for name, value in attributes.items()}
    return handler_model.compute(values, first, second), None


@pytest.mark.parametrize("seed", seeds(8, 100))
def test_what_surrounds_the_call_keeps_the_result(monkeypatch, seed):
    monkeypatch.setattr(jax.ffi, "ffi_call", lambda *a: partial(stand_in_for_the_handler, *a))
    for pass_, primitive in PRIMITIVES.items():

        def impl(a, b, pass_=pass_, **params):
            plan = make_plan(Call(pass_, operand_dtype=a.dtype, **params))
            assert plan.route != "xla"
            return jnp.asarray(run_plan(plan, a, b))

        monkeypatch.setattr(primitive, "impl", impl)
    rng = np.random.default_rng(seed)
    case = random_case(rng)
    data = tensors(rng, case)
    with on_cpu():
        assert_close(three_passes(drop_in(case))(*data), case.passes(*data))
