"""Drawn regions in every kernel that runs one, against NumPy: emulated, and on a GPU."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from jax_cudnn_conv import _native
from jax_cudnn_conv._conv.attributes import TARGET as CONVOLUTION
from jax_cudnn_conv._native import hooks
from jax_cudnn_conv._region.operations import OPERATIONS
from jax_cudnn_conv._region.select import SEPARATE_TARGET

from ..helpers.drawn_regions import draw_operands, draw_region
from ..helpers.handler_model import attributes_of, compute, operand_roles, stored_shape
from ..helpers.random_cases import random_depthwise_case, random_hopper_case
from ..helpers.recipes import check_compiles
from ..helpers.reference import Conv
from ..helpers.region_checks import check, passes_the_tuners_check
from ..helpers.region_model import lines_of
from ..helpers.region_runs import FIRST_OPERAND, POLICY, everywhere, recipes_of, run_call
from ..helpers.support import assert_close, normal, on_gpu, on_hopper
from ..helpers.sweeps import seeds


def draw_alone(seed, is_large):
    rng = np.random.default_rng([seed, 31])
    dtypes = ["bfloat16", "float32", "float16"][: 2 + is_large]
    channels, batch = int(rng.choice([1, 3, 12, 24, 64, 264, 520])), int(rng.choice([1, 3]))
    shape = (batch, int(rng.integers(1, (1e6 if is_large else 2e4) // channels)), channels)
    own = {"version": 3, "shape": shape, "dtype": str(rng.choice(dtypes))}
    attributes = own | draw_region(rng, dtypes, batch, has_pass=False)
    attributes |= POLICY | {"workspace_bytes": _native.separate_workspace(attributes)}
    return attributes, draw_operands(rng, attributes, shape)


@everywhere
@pytest.mark.parametrize("seed", seeds(8, 150, "REGION_CASES"))
def test_a_region_alone(tmp_path, where, seed):
    attributes, operands = draw_alone(seed, where == "gpu")
    print(attributes)
    results = run_call(tmp_path, where, attributes, hooks.separate_recipe(attributes, 2), operands)
    check(attributes, attributes["shape"], attributes["dtype"], None, operands, results)


def draw_layer(rng, family, is_large):
    size = rng.integers(3, 90 if is_large else 14, 2).tolist()
    if family == "depthwise":
        case = random_depthwise_case(rng, for_handler=True)
        return case if np.prod(case.w[:-2]) <= 9 else draw_layer(rng, family, is_large)
    if family == "narrow":
        return Conv((3, *size, 64), (3, 2, 16, int(rng.choice([64, 128]))), groups=4)
    if family in ("thin", "direct"):
        channels = rng.permutation([3, int(rng.choice([5, 16]))]).tolist()
        return Conv((2, *size, channels[0]), (3, 2, *channels))
    return random_hopper_case(rng, *((1e6, 1e9) if is_large else (2e5, 4e6)))


def draw_joined(seed, family, is_large):
    """Draws a pass with a region that the family can run whole. cuDNN is followed by the separate
    kernel."""
    rng = np.random.default_rng([seed, 32])
    case, pass_ = draw_layer(rng, family, is_large), str(rng.choice(["fprop", "dgrad"]))
    dtype = str(rng.choice(["bfloat16", "float16"] if is_large else ["bfloat16"]))
    dtype = "float32" if family != "narrow" and seed % 3 == 1 else dtype
    # In float32, the Hopper kernel needs K-major weights.
    outputs_last = int(pass_ == "dgrad" or (family, dtype) != ("hopper", "float32"))
    plain = attributes_of(case, pass_, dtype, **POLICY, version=7, outputs_last=outputs_last)
    shape = tuple(plain["y" if pass_ == "fprop" else "x"])
    sums = family not in ("thin", "direct") and (family == "hopper" or seed % 4 > 0)
    region = draw_region(
        rng, [dtype] if family == "hopper" else [dtype, "float32"], shape[0], has_pass=True,
        sums=sums, rows=not sums or family in ("hopper", "cudnn"),
        whole=0 if sums and family == "narrow" else 3,
        masks=family != "hopper" or shape[-1] % 16 == 0,
    )  # fmt: skip
    pair = [normal(rng, stored_shape(plain, role), dtype) for role in operand_roles(plain)]
    scale = np.prod(case.w[:-2]) * (case.w[-2] if pass_ == "fprop" else case.w[-1] // case.groups)
    index = operand_roles(plain).index("w")
    pair[index] = (pair[index] / scale**0.5).astype(pair[index].dtype)
    source = compute(plain | {"result_dtype": "float64"}, *pair)
    return rng, plain | region, [*pair, *draw_operands(rng, region, shape)], source


FAMILIES = {"hopper": 14, "depthwise": 4, "narrow": 3, "thin": 3, "direct": 2, "cudnn": 3}


@everywhere
@pytest.mark.parametrize(
    ("family", "seed"),
    [(f, seed) for f, n in FAMILIES.items() for seed in seeds(n, 25 * n, "REGION_CASES")],
)
def test_a_region_in_a_convolutions_call(tmp_path, where, family, seed):
    if where == "gpu" and family == "hopper" and not on_hopper():
        pytest.skip("it cannot run there")
    rng, attributes, operands, source = draw_joined(seed, family, where == "gpu")
    print(attributes)
    if family != "cudnn":
        recipes = recipes_of(attributes, family, int(rng.choice([1, 132])))
        recipe = recipes[rng.integers(len(recipes))]
    else:
        recipe = {"name": "cudnn"} if where == "gpu" else hooks.following_recipe(attributes)
    results = run_call(tmp_path, where, attributes, recipe, operands, source)
    is_tf32 = where == "gpu" and attributes["dtype"] == "float32"
    noise = 4e-3 if is_tf32 else 1e-5
    check(attributes, source.shape, attributes["dtype"], source, operands[2:], results, noise)
    if where == "gpu" and family != "cudnn":
        assert _native.plan_report(CONVOLUTION, 0, attributes | {"engine": recipe["name"]})["fused"]


@everywhere
@pytest.mark.parametrize("family", ["alone", "depthwise", "hopper"])
def test_moments_keep_their_digits_beside_a_large_mean(tmp_path, rng, where, family):
    if family == "hopper" and where == "gpu" and not on_hopper():
        pytest.skip("it cannot run there")
    x, means = normal(rng, (2, 37, 41, 16)), np.float32([1e4] * 14 + [0, 0])
    x[0, 0, 0, -1], x[..., 0] = 1e4, 0  # An outlier comes first, and one channel is constant.
    code = "; channel float32; add 0 1; store 2; moments 2"
    rows = POLICY | {"operand_rows": 1, "sum_rows": 1}
    if family == "alone":
        own = {"version": 3, "shape": x.shape, "dtype": "float32", "region": f"whole float32{code}"}
        attributes, operands = own | rows, [x, means]
        recipe = hooks.separate_recipe(attributes, 2)
    else:
        w = np.eye(16, dtype="f") if family == "hopper" else np.ones((16, 1), "f")
        case = Conv(x.shape, (1, 1, w.shape[1], 16), groups=16 // w.shape[1])
        own = {"version": 7, "region": f"input{code}", "outputs_last": int(family != "hopper")}
        attributes = attributes_of(case, "fprop", "float32", **own | rows)
        recipe, operands = (
            recipes_of(attributes, family, 2)[0],
            [x, w.reshape(stored_shape(attributes, "w")), means],
        )
    stored, mean, variance, remainder = run_call(tmp_path, where, attributes, recipe, operands)
    np.testing.assert_allclose(stored, x + means, rtol=1e-3)
    exact = np.float64(stored).reshape(1, -1, 16)
    assert np.all(abs(np.float64(mean) + remainder - exact.mean(1)) <= 1e-6 * exact.std(1))
    np.testing.assert_allclose(variance, exact.var(1), 1e-4, 1e-7)


@pytest.mark.gpu
def test_thousands_of_parts_are_first_merged_in_runs(rng):
    case = Conv((37, 211, 209, 32), (1, 1, 1, 32), groups=32)
    region = {"region": "input; store 0; sum 0; moments 0", "operand_rows": 1, "sum_rows": 1}
    attributes = attributes_of(
        case, "fprop", "bfloat16", **POLICY | region, version=7, outputs_last=1
    )
    recipe = next(r for r in recipes_of(attributes, "depthwise", 0) if len(r["launches"]) == 3)
    x, w = normal(rng, case.x, "bfloat16"), np.ones(case.w, jnp.bfloat16)
    results = run_call(None, "gpu", attributes, recipe, [x, w])
    check(attributes, case.x, "bfloat16", np.float64(x), [], results)


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.skipif(on_gpu(), reason="they have just run")
@pytest.mark.parametrize("seed", seeds(2, 60))
def test_nvrtc_compiles_them(seed):
    check_compiles(hooks.separate_recipe(draw_alone(seed, True)[0], 132), "75")
    for family in sorted(FAMILIES.keys() - {"cudnn"}):
        recipe = recipes_of(draw_joined(seed, family, False)[1], family, 132)[0]
        check_compiles(recipe, "90a" if family == "hopper" else "80")


def test_the_drawn_regions_have_every_operation():
    drawn = (
        draw_region(np.random.default_rng(seed), ["float32"], 2, has_pass=True)
        for seed in range(300)
    )
    assert {words[0] for region in drawn for words in lines_of(region)} >= OPERATIONS.keys()


@pytest.mark.parametrize("seed", seeds(30, 1000))
def test_the_tuners_check_accepts_the_right_results(seed):
    assert passes_the_tuners_check(draw_alone(seed, False)[0])
    assert passes_the_tuners_check(draw_joined(seed, "cudnn", False)[1])


@pytest.mark.parametrize("has_pass", [False, True])
@pytest.mark.parametrize("spoiled", range(5))
def test_the_tuners_check_finds_a_store_or_a_sum_that_is_a_tenth_off(has_pass, spoiled):
    code = (
        "; whole float32; row float32; add 0 1; add 3 2; exp 4; store 4; store 5; sum 5; moments 5"
    )
    own = POLICY | {"operand_rows": 3, "sum_rows": 3, "dtype": "float32"}
    own["region"] = ("input" if has_pass else "whole float32") + code
    case = Conv((3, 9, 10, 2), (3, 2, 2, 8), (2, 1), ((1, 1), (1, 0)))
    layer = (
        attributes_of(case, "fprop", "float32", version=7)
        if has_pass
        else {"version": 3, "shape": case.x}
    )

    def spoil(results):
        return [a * np.float32(1.1 if i == spoiled else 1) for i, a in enumerate(results)]

    assert passes_the_tuners_check(layer | own)
    assert not passes_the_tuners_check(layer | own, spoil)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 5}, "Upgrade"),
        ({"sum_rows": 2}, "rows must divide"),
        ({"dtype": "float64"}, "takes no float64"),
        ({"region": "whole float32"}, "must have a store or a sum"),
        ({"region": "input; sum 0"}, "no input"),
        ({"region": "whole float32; add 0 1; sum 1"}, "a value that it lacks"),
        ({"region": "whole float32; add 0; sum 1"}, "no 'add' of 1 values"),
        ({"region": "whole float32; system 0; sum 1"}, "no 'system'"),
        ({"region": "whole float32; constant 1)+f(; sum 0"}, "must be a number"),
        ({"region": "whole float32 x; sum 0"}, "too many words"),
        ({"region": "whole float32" + "; sum 0" * 5}, "too many sums"),
        ({"region": "whole float32; " * 11 + "sum 0"}, "too many operands"),
        ({"region": "whole float32; " + "neg 0; " * 200 + "sum 0"}, "too many instructions"),
    ],
)
def test_bad_attributes_are_refused(changes, message):
    good = {"version": 3, "shape": (3, 9, 4), "dtype": "float32", "operand_rows": 1, "sum_rows": 1}
    good |= POLICY | {"region": "whole float32; sum 0"}
    _native.check_call(SEPARATE_TARGET, good)
    with pytest.raises(ValueError, match=message):
        _native.check_call(SEPARATE_TARGET, good | changes)


def draw_in_pieces(seed, is_large):
    """A dense layer, and for each tensor that is to be in pieces, its first one's channels."""
    rng = np.random.default_rng([seed, 33])
    pass_, dtype = ("fprop", "dgrad", "wgrad")[seed % 3], ("bfloat16", "float32")[seed // 3 % 2]
    row = 128 // jnp.dtype(dtype).itemsize
    firsts = row * rng.integers(1, 4 if is_large else 2, 2)
    inputs, outputs = (
        int(n) for n in firsts + rng.choice([8, 48, row, 2 * row][: 3 + is_large], 2)
    )
    case = random_hopper_case(rng, *((1e6, 1e8) if is_large else (2e4, 2e5)))
    case = dataclasses.replace(case, x=(*case.x[:-1], inputs), w=(*case.w[:-2], inputs, outputs))
    if np.prod(case.y, dtype=float) * np.prod(case.w[:-1]) > (2e9 if is_large else 8e6):
        return draw_in_pieces(seed + 600, is_large)
    outputs_last = int((pass_, dtype) != ("fprop", "float32"))
    plain = attributes_of(case, pass_, dtype, **POLICY, version=7, outputs_last=outputs_last)
    pair = [normal(rng, stored_shape(plain, role), dtype) for role in operand_roles(plain)]
    pair[1] = (pair[1] / np.prod(case.w[:-1]) ** 0.5).astype(pair[1].dtype)
    source, cuts = compute(plain | {"result_dtype": "float64"}, *pair), {0: int(firsts[0])}
    if pass_ == "wgrad":
        return plain, pair, source, cuts
    region = draw_region(rng, [dtype], case.x[0], has_pass=True, whole=2, masks=False)
    operands = draw_operands(rng, region, source.shape)
    whole = [FIRST_OPERAND + i for i, a in enumerate(operands) if a.shape == source.shape]
    cuts |= {2: int(firsts[1])} | dict.fromkeys(whole[-1:], row)
    kept = rng.permutation([*cuts])[: rng.integers(1, 5)]
    return plain | region, [*pair, *operands], source, {s: n for s, n in cuts.items() if s in kept}


@everywhere
@pytest.mark.parametrize("seed", seeds(6, 60, "REGION_CASES"))
def test_tensors_in_pieces(tmp_path, where, seed):
    """On a GPU, cuDNN gets copies that are in one piece."""
    attributes, operands, source, cuts = draw_in_pieces(seed, where == "gpu")
    attributes |= {"piece_slots": [*cuts], "first_channels": [*cuts.values()]}
    print(attributes)
    recipes = recipes_of(attributes, "hopper", 2) if where != "gpu" or on_hopper() else []
    for recipe in recipes[:1] if where != "gpu" else [*recipes, {"name": "cudnn"}]:
        results = run_call(tmp_path, where, attributes, recipe, operands, source)
        noise = 4e-3 if where == "gpu" and attributes["dtype"] == "float32" else 1e-5
        if attributes["pass"] == "wgrad":
            assert_close(results[0], source, "tf32" if attributes["dtype"] == "float32" else None)
        else:
            check(
                attributes, source.shape, attributes["dtype"], source, operands[2:], results, noise
            )
    assert recipes or (on_gpu() and not on_hopper())


@pytest.mark.parametrize(("first", "inputs", "window"), [(32, 64, 1), (96, 128, 1), (32, 96, 3)])
def test_a_weight_gradients_tile_may_span_both_pieces(tmp_path, rng, first, inputs, window):
    case, dtype = Conv((3, 7, 5, inputs), (window, 1, inputs, 64), (2, 2)), "float32"
    attributes = attributes_of(case, "wgrad", dtype, **POLICY, version=7, outputs_last=1)
    pair = [normal(rng, shape, dtype) for shape in (case.x, case.y)]
    expected = compute(attributes | {"result_dtype": "float64"}, *pair)
    attributes |= {"piece_slots": [0], "first_channels": [first]}
    recipe, *_ = recipes_of(attributes, "hopper", 132)
    (got,) = run_call(tmp_path, "gpu" if on_hopper() else "emulator", attributes, recipe, pair)
    assert_close(got, expected, "tf32")


@everywhere
def test_a_sine_and_a_cosine_keep_their_digits_at_any_size(tmp_path, rng, where):
    x = np.float32(rng.choice([-1, 1], (1, 4096, 4)) * 10 ** rng.uniform(-8, 9, (1, 4096, 4)))
    x[0, :3] = [[0, -0.0, np.inf, np.nan], np.pi * np.arange(1, 5), [65536, 65537, 3e38, 1e-30]]
    own = {"version": 4, "shape": x.shape, "dtype": "float32", "operand_rows": 1, "sum_rows": 1}
    attributes = POLICY | own | {"region": "whole float32; sin 0; cos 0; store 1; store 2"}
    results = run_call(tmp_path, where, attributes, hooks.separate_recipe(attributes, 2), [x])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(results, [np.sin(np.float64(x)), np.cos(np.float64(x))], 3e-7)
    assert np.signbit(results[0][0, 0, :2]).tolist() == [False, True]
    assert results[1][0, 0, 0] == 1


@everywhere
@pytest.mark.parametrize("seed", seeds(3, 40, "REGION_CASES"))
def test_a_mask_in_bits(tmp_path, where, seed):
    """The Hopper kernels read it, and after any other engine the separate kernel does."""
    rng, dtype = np.random.default_rng([seed, 35]), ("bfloat16", "float32")[seed % 2]
    case = random_hopper_case(rng, *((1e6, 1e8) if where == "gpu" else (1e4, 1e5)))
    channels = int(rng.choice([128, 256, 384]))
    case = dataclasses.replace(case, x=(*case.x[:-1], channels), w=(*case.w[:-2], channels, 16))
    plain = attributes_of(case, "dgrad", dtype, **POLICY, version=7, outputs_last=1)
    pair = [normal(rng, stored_shape(plain, role), dtype) / 8 for role in operand_roles(plain)]
    source = compute(plain | {"result_dtype": "float64"}, *pair)
    code = f"input; whole {dtype}; add 0 1; bits int8; select_n 3 1 2; store 4" + "; sum 4" * (
        seed % 3
    )
    attributes = plain | {"region": code, "operand_rows": 1, "sum_rows": 1}
    operands = draw_operands(rng, attributes, case.x)
    assert passes_the_tuners_check(attributes)
    other = {"name": "cudnn"} if where == "gpu" else hooks.following_recipe(attributes)
    ours = recipes_of(attributes, "hopper", 2)[:1] if where != "gpu" or on_hopper() else []
    for i, recipe in enumerate([other, *ours]):
        (folder := tmp_path / str(i)).mkdir()
        results = run_call(folder, where, attributes, recipe, [*pair, *operands], source)
        check(
            attributes, case.x, dtype, source, operands, results, 4e-3 if where == "gpu" else 1e-5
        )


@pytest.mark.usefixtures("nvrtc")
def test_nvrtc_survives_a_tile_whose_boxes_choose_between_two_pieces():
    case, pieces = (
        Conv((2, 6, 11, 96), (1, 1, 96, 32)),
        {"piece_slots": [0], "first_channels": [64]},
    )
    attributes = attributes_of(
        case, "wgrad", "float32", **POLICY | pieces, version=7, outputs_last=1
    )
    for recipe in recipes_of(attributes, "hopper", 132):
        check_compiles(recipe, "90a")
