"""The Hopper kernels without a GPU: their schedules, compiled by NVRTC, and run on the CPU."""

import itertools
import re
from functools import partial

import jax
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv import _native
from jax_cudnn_conv._api.activations import NAMES

from ..helpers.handler_model import RESULT, WIDENED, epilogue_of
from ..helpers.random_cases import random_hopper_case
from ..helpers.recipes import check_compiles, check_on_the_cpu, kernels
from ..helpers.reference import Conv
from ..helpers.support import drop_in, handler_calls, three_passes
from ..helpers.sweeps import grid, seeds

proposals = partial(kernels, family="hopper")
SAME = ((1, 1), (1, 1))


def drawn_changes(rng, case, pass_, dtype):
    """To the attributes: w's layout, the result's dtype and an epilogue."""
    changes = dict(WIDENED) if dtype != "float32" and rng.random() < 0.25 else {}
    if pass_ == "wgrad":
        return changes
    if rng.random() < 0.5:
        rows = int(rng.choice([1, case.x[0]]))
        epilogue = epilogue_of(str(rng.choice(NAMES)), rng.integers(2), rows)
        changes |= epilogue
        if rng.random() < 0.3:
            changes["bias_dtype"] = "float32"
    outputs_last = pass_ != "fprop" if dtype == "float32" else rng.random() < 0.7
    return changes | {"outputs_last": int(outputs_last)}


@pytest.mark.parametrize("seed", seeds(9, 300, "HOPPER_CASES"))
def test_the_source_is_right_on_the_cpu(tmp_path, seed):
    rng = np.random.default_rng([seed, 7])
    case, pass_ = random_hopper_case(rng, 3e5, 6e6), list(RESULT)[seed % 3]
    dtype = "float32" if rng.random() < 0.4 else "bfloat16"
    changes = drawn_changes(rng, case, pass_, dtype)
    # For few multiprocessors, small layers get large tiles.
    attributes, proposed = proposals(case, pass_, dtype, int(rng.choice([1, 4, 132])), **changes)
    check_on_the_cpu(tmp_path, rng, attributes, proposed)


@pytest.mark.parametrize(
    ("case", "pass_", "setting"),
    [
        (Conv((3, 20, 16, 64), (3, 3, 64, 64), None, SAME), "fprop", r"_n\d+_.*_s\dx0x"),
        (Conv((2, 3, 16, 8, 32), (3, 3, 3, 32, 32), None, ((1, 1),) * 3), "dgrad", r"_m\d+_"),
        (Conv((8, 9, 9, 32), (3, 3, 32, 64), None, ((7, 7),) * 2, (7, 7)), "fprop", "_skips"),
        (Conv((2, 15, 17, 72), (1, 1, 72, 40), (2, 3)), "dgrad", "_t"),
        (Conv((5, 7, 9, 24), (1, 1, 24, 136)), "fprop", r"_t1x\d+_"),
        (Conv((2, 6, 8, 128), (3, 3, 128, 64), None, SAME), "wgrad", "_direct"),
        (Conv((2, 96, 99, 16), (3, 3, 16, 16), (3, 3)), "fprop", "_t"),
        (Conv((2, 230, 24), (20, 24, 32), (10,), ((5, 5),)), "fprop", "_t"),
        (Conv((2, 230, 24), (20, 24, 32), (10,), ((5, 5),)), "dgrad", "_t"),
        (Conv((3, 48, 7, 24), (16, 1, 24, 32), (16, 1)), "wgrad", "_t"),
    ],
    ids=[
        "resident",
        "pixels as rows",
        "skipping",
        "empty phases",
        "flattened",
        "direct",
        "jobs that lap the ring",
        "loads a long stride apart",
        "stores a long stride apart",
        "a long stride down the height",
    ],
)
def test_each_special_way_is_right_on_the_cpu(tmp_path, rng, case, pass_, setting):
    attributes, proposed = proposals(case, pass_, "bfloat16", 1)
    check_on_the_cpu(
        tmp_path, rng, attributes, [r for r in proposed if re.search(setting, r["name"])]
    )


@pytest.mark.parametrize(
    ("case", "setting"),
    [
        (Conv((1, 16, 16, 64), (3, 3, 64, 64), None, SAME), r"_m3x64_t1x"),
        (Conv((16, 5, 5, 64), (3, 3, 64, 16), None, SAME), r"_m3x64_t8x.*_b16"),
        (Conv((8, 40, 32), (7, 32, 96), (2,), ((3, 3),)), r"_m[2-4]x"),
        (Conv((3, 9, 7, 264), (1, 1, 264, 20)), r"_m1x144_"),
    ],
    ids=[
        "strips down the height",
        "K along the batch, stored singly",
        "strips that lack taps",
        "inputs in two boxes",
    ],
)
def test_each_special_way_in_tf32_is_right_on_the_cpu(tmp_path, rng, case, setting):
    attributes, proposed = proposals(case, "wgrad", "float32", 1)
    check_on_the_cpu(
        tmp_path, rng, attributes, [r for r in proposed if re.search(setting, r["name"])]
    )


@pytest.mark.parametrize("window", [1, 3], ids=["empty phases", "uneven phases"])
def test_a_small_layer_gives_each_phase_a_block(tmp_path, rng, window):
    case = Conv((1, 9, 9, 32), (window, window, 32, 128), (2, 2))
    attributes, proposed = proposals(case, "dgrad", "bfloat16")
    assert [recipe["steps"] % 4 for recipe in proposed] == [0] * len(proposed)
    check_on_the_cpu(tmp_path, rng, attributes, proposed)


@grid(size=[(5, 4, 4), (3, 16, 16), (3, 7, 9)], window=[1, 3])
def test_a_bias_for_each_example_is_right_on_the_cpu(tmp_path, rng, size, window):
    case = Conv((*size, 32), (window, window, 32, 32 * window - 8), None, ((window // 2,) * 2,) * 2)
    changes = epilogue_of("hard_swish", True, size[0])
    check_on_the_cpu(tmp_path, rng, *proposals(case, "fprop", "bfloat16", 1, **changes))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_long_sum_is_right_in_several_runs(tmp_path, rng, dtype):
    case = Conv((3, 20, 24, 32), (3, 3, 32, 64), None, SAME)
    attributes, (recipe, *_) = proposals(case, "wgrad", dtype)
    files = recipe["files"]
    # The length of a run is the schedule's last field.
    text, count = re.subn(r"(kSchedule = .*, )\d+, }", r"\g<1>2}", files["specialisation.h"])
    files["specialisation.h"] = text
    assert (count, recipe["steps"] > 8) == (1, True)
    check_on_the_cpu(tmp_path, rng, attributes, [recipe])


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("seed", seeds(9, 300))
def test_nvrtc_compiles_them(seed):
    rng = np.random.default_rng([seed, 8])
    case, pass_ = random_hopper_case(rng, 1e8, 1e12), list(RESULT)[seed % 3]
    dtype = ["bfloat16", "float16", "float32"][seed // 3 % 3]
    _, proposed = proposals(case, pass_, dtype, **drawn_changes(rng, case, pass_, dtype))
    check_compiles(proposed[rng.integers(len(proposed))], "90a")


@pytest.mark.parametrize("seed", seeds(4, 100))
def test_every_covered_layer_has_recipes_that_fit(seed):
    rng = np.random.default_rng([seed, 9])
    for _ in range(20):
        case = random_hopper_case(rng, 1e3, 10 ** rng.uniform(5, 12))
        for pass_, dtype in itertools.product(RESULT, ["float16", "float32"]):
            attributes, proposed = proposals(
                case, pass_, dtype, **drawn_changes(rng, case, pass_, dtype)
            )
            assert len({recipe["name"] for recipe in proposed}) == len(proposed) > 0
            room = {k[0]: k[2] for k in _native.estimate(attributes, 90, "auto")[1]}["hopper"]
            for recipe in proposed:
                launch = recipe["launches"][0]
                assert launch["shared_bytes"] <= 227 << 10
                assert recipe["split_bytes"] <= room
                boxes = [value["box"] for kind, value in launch["arguments"] if kind == "map"]
                assert 1 <= np.min(boxes) <= np.max(boxes) <= 256


@pytest.mark.parametrize(
    ("case", "covered"),
    [
        (Conv((1, 1, 16), (1, 16, 16)), True),
        (Conv((1, 4000, 16), (512, 16, 16), (8,)), True),
        (Conv((1, 9, 9, 9, 16), (8, 8, 8, 16, 2048), (8, 8, 8)), True),
        (Conv((1, 2**29, 32), (3, 32, 32), dilation=(2**18,)), True),
        (Conv((2**20, 1, 1, 64), (1, 1, 64, 64), (2, 2)), True),
        (Conv((1, 4000, 16), (1537, 16, 16)), False),
        (Conv((1, 4000, 16), (3, 16, 16), (9,)), False),
        (Conv((1, 2**29 + 1, 16), (3, 16, 16)), False),
        (Conv((8, 400, 8), (3, 8, 64)), False),
        (Conv((8, 400, 64), (3, 64, 68)), False),
        (Conv((8, 400, 128), (3, 64, 128), groups=2), False),
    ],
)
def test_the_limits(case, covered):
    for pass_ in RESULT:
        assert bool(proposals(case, pass_, "bfloat16")[1]) == covered
    if case.w[-1] % 8 == 0:  # Half as many channels fill a vector in float32.
        assert bool(proposals(case, "wgrad", "float32")[1]) == covered


@pytest.mark.parametrize("pass_", ["fprop", "dgrad"])
def test_a_long_window_is_read_in_pieces(tmp_path, rng, pass_):
    case = Conv((1, 700, 16), (600, 16, 16), (2,), ((9, 0),))
    attributes, proposed = proposals(case, pass_, "bfloat16")
    # A patch is wider than its tile only if it serves several taps.
    shares = [r for r in proposed if len(set(re.findall(r"_[tp]1x(\d+)", r["name"]))) == 2]
    check_on_the_cpu(tmp_path, rng, attributes, shares[:1])


def test_float32_needs_tf32_and_k_major_weights():
    case = Conv((8, 400, 64), (3, 64, 64))
    every = itertools.product(RESULT, (0, 1), (0, 1))
    covered = {
        (pass_, last, exact)
        for pass_, last, exact in every
        if proposals(case, pass_, "float32", outputs_last=last, exact=exact)[1]
    }
    assert covered == {("fprop", 0, 0), ("dgrad", 1, 0), ("wgrad", 1, 0)}


@pytest.mark.parametrize(
    ("options", "as_they_lie"),
    [({}, True), ({"engine": "cudnn"}, False), ({"workspace_limit": 1 << 16}, False)],
)
def test_the_weights_go_as_they_lie_if_cudnn_has_room_to_copy_them(options, as_they_lie):
    case = Conv((8, 28, 28, 128), (3, 3, 128, 128), None, SAME)
    shapes = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in (case.x, case.w, case.y))
    with jcc.options(**options):
        calls = handler_calls(three_passes(drop_in(case)), *shapes)
    assert ["outputs_last = 1" in call for call in calls] == [as_they_lie] * 3
