"""Our own kernels without a GPU: compiled by NVRTC, and run on the CPU."""

import jax
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv._api.activations import NAMES
from jax_cudnn_conv._native import hooks

from ..helpers.handler_model import (
    RESULT,
    WIDENED,
    attributes_of,
    epilogue_of,
)
from ..helpers.random_cases import random_depthwise_case, random_narrow_case
from ..helpers.recipes import by_kind, check_compiles, check_on_the_cpu, kernels
from ..helpers.reference import Conv
from ..helpers.region_runs import POLICY
from ..helpers.support import drop_in, lower_for_cuda
from ..helpers.sweeps import grid, seeds

ARCHITECTURES = ("80", "90", "120")
SPREAD = [
    ("bfloat16", Conv((64, 56, 48, 96), (7, 7, 1, 96), None, ((3, 3), (3, 3)), groups=96)),
    ("float16", Conv((32, 57, 40, 72), (3, 3, 1, 144), (2, 2), ((0, 1), (0, 1)), groups=72)),
    ("float32", Conv((8, 500, 700, 1), (31, 31, 1, 1))),
    ("bfloat16", Conv((4, 3000, 77), (257, 1, 77), None, ((512, 0),), (2,), groups=77)),
    ("float16", Conv((2, 20, 30, 40, 48), (3, 3, 3, 3, 16), (1, 2, 3), groups=16)),
    ("bfloat16", Conv((2**20, 2**14, 8), (4, 1, 8), groups=8)),
    ("bfloat16", Conv((64, 28, 30, 192), (3, 3, 16, 192), None, ((1, 1), (1, 1)), groups=12)),
    ("float16", Conv((8, 9000, 32), (11, 32, 32), None, ((25, 25),), (5,))),
]


@pytest.mark.usefixtures("nvrtc")
@grid(pass_=RESULT, index=range(len(SPREAD)))
def test_nvrtc_compiles_each_kind(index, pass_):
    """The architectures take turns, unless there is time for all."""
    dtype, case = SPREAD[index]
    turn = index + list(RESULT).index(pass_)
    kinds = by_kind(kernels(case, pass_, dtype)[1])
    assert kinds
    for kernel, *_ in kinds:
        for i in seeds(1, len(ARCHITECTURES)):
            check_compiles(kernel, ARCHITECTURES[(turn + i) % len(ARCHITECTURES)])


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_nvrtc_compiles_the_copies_for_cudnn(dtype):
    recipe = hooks.copy_kernels(attributes_of(Conv((1, 4, 2), (1, 2, 2)), "fprop", dtype))
    image = hooks.compile(recipe["main"], recipe["files"], "75")
    assert b"cudnn_transpose" in image
    assert b"cudnn_widen" in image


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("index", range(len(NAMES)))
def test_nvrtc_compiles_each_epilogue(index):
    dtype, case = SPREAD[index % len(SPREAD)]
    attributes, (kernel, *_) = kernels(case, "fprop", dtype, **epilogue_of(NAMES[index], index % 2))
    for recipe in (kernel, hooks.following_recipe(attributes)):
        check_compiles(recipe, ARCHITECTURES[index % 3])


@pytest.mark.usefixtures("nvrtc")
def test_a_failed_compile_gives_the_compilers_reason():
    with pytest.raises(RuntimeError, match=r"(?s)NVRTC.*broken\.cu.*no_such_type"):
        hooks.compile("broken.cu", {"broken.cu": "no_such_type x;"}, "90")


def test_indices_are_wide_only_where_they_must_be():
    def index_type(case):
        files = kernels(case, "fprop", "bfloat16")[1][0]["files"]
        return files["specialisation.h"].split("using Index = ")[1].split(";")[0]

    assert index_type(Conv((8, 4096, 8), (4, 1, 8), groups=8)) == "int"
    assert index_type(Conv((1, 2**31 - 1, 1), (4, 1, 1))) == "long long"
    assert index_type(Conv((2**26, 2**14, 8), (4, 1, 8), groups=8)) == "long long"


@pytest.mark.parametrize("seed", seeds(4, 60))
def test_the_depthwise_source_is_right_on_the_cpu(tmp_path, seed):
    rng = np.random.default_rng(seed)
    case, dtype = random_depthwise_case(rng, for_handler=True), ["float32", "bfloat16"][seed % 2]
    for pass_ in RESULT:
        check_on_the_cpu(tmp_path, rng, *kernels(case, pass_, dtype))


@pytest.mark.parametrize("seed", seeds(4, 32, "NARROW_CASES"))
def test_the_narrow_source_is_right_on_the_cpu(tmp_path, seed):
    rng = np.random.default_rng(seed)
    case = random_narrow_case(rng)
    for pass_ in RESULT:
        # For few multiprocessors, small layers get large tiles.
        changes = WIDENED if pass_ == "wgrad" and seed % 2 else {}
        attributes, proposed = kernels(
            case, pass_, "bfloat16", int(rng.choice([1, 4, 132])), **changes
        )
        if pass_ == "dgrad" and max(case.strides) > 1:
            assert not proposed
        else:
            check_on_the_cpu(tmp_path, rng, attributes, proposed)


@pytest.mark.parametrize("seed", seeds(len(NAMES), 4 * len(NAMES)))
def test_the_epilogue_is_right_on_the_cpu(tmp_path, seed):
    rng, index = np.random.default_rng([seed, 5]), seed % len(NAMES)
    pass_ = ["fprop", "dgrad"][seed // 2 % 2]
    if index % 3:
        case, dtype = (
            random_depthwise_case(rng, for_handler=True),
            ["float32", "bfloat16"][index % 2],
        )
    else:
        case, dtype = Conv((3, 9, 21, 32), (3, 2, 16, 64), groups=2), "bfloat16"
    epilogue = epilogue_of(NAMES[index], rng.integers(2), case.x[0] if seed % 4 < 2 else 1)
    check_on_the_cpu(tmp_path, rng, *kernels(case, pass_, dtype, **epilogue))


MIXED = [
    WIDENED,
    WIDENED | epilogue_of("relu", True),
    epilogue_of("silu", True) | {"bias_dtype": "float32"},
    epilogue_of("none", True) | {"bias_dtype": "float32", "residual_dtype": "float32"},
]


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("index", range(len(MIXED)))
@pytest.mark.parametrize("width", [1, 16])
def test_results_and_terms_in_float32(tmp_path, rng, width, index):
    case = Conv((2, 7, 11, 32), (3, 3, width, 32), groups=32 // width)
    attributes, proposed = kernels(case, ["fprop", "dgrad"][index % 2], "bfloat16", **MIXED[index])
    # The widest vectors, whose floats no longer fit one access.
    widest = max(proposed, key=lambda recipe: recipe["name"])
    check_on_the_cpu(tmp_path, rng, attributes, [widest])
    check_compiles(widest, "90")


def test_families_that_cover_one_layer_all_propose():
    attributes, _ = kernels(Conv((8, 30, 30, 32), (3, 3, 32, 32)), "wgrad", "bfloat16", **WIDENED)
    proposed = hooks.kernel_recipes(attributes, 132)
    assert {recipe["family"] for recipe in proposed} == {"narrow", "hopper", "thin", "direct"}


@pytest.mark.parametrize("dilation", [1, 100, 200, 256, 512])
@pytest.mark.parametrize("window", [(2,), (12,), (3, 3)])
def test_the_lowering_goes_by_what_the_kernels_cover(window, dilation):
    sizes, steps = (8000, 1200)[: len(window)], (dilation,) * len(window)
    case = Conv((32, *sizes, 64), (*window, 32, 64), dilation=steps, groups=2)
    shapes = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in (case.x, case.w))
    with jcc.options(rewrites=False, fallback="error"):
        is_ours = "outputs_last = 1" in lower_for_cuda(drop_in(case), *shapes)
    attributes, narrow = kernels(case, "fprop", "bfloat16")
    assert is_ours == bool(hooks.wanted_recipes(attributes, 90, 227 << 10))
    assert bool(narrow) == (dilation <= {(2,): 256, (12,): 100, (3, 3): 1}[window])


@pytest.mark.parametrize("engine", ["auto", "kernel"])
@pytest.mark.parametrize("size", [8, 32])
def test_an_engines_name_brings_back_the_very_kernel_that_was_tuned(engine, size):
    """The tuning cache keeps code by that name. On small images, sums for each example run apart
    unless the option asks for our kernels."""
    case = Conv((64, size, size, 128), (3, 3, 128, 128))
    region = {"region": "input; store 0; sum 0", "operand_rows": 1, "sum_rows": 64}
    policy = POLICY | {"engine": engine}
    attributes = attributes_of(
        case, "fprop", "bfloat16", **policy | region, version=7, outputs_last=1
    )
    tuned = hooks.wanted_recipes(attributes, 90, 227 << 10)
    assert tuned
    for recipe in tuned:
        assert hooks.wanted_recipes(attributes | {"engine": recipe["name"]}, 90, 227 << 10) == [
            recipe
        ]
