"""Our mma.sync kernels for thin layers: their source on the CPU, and every recipe on the GPU."""

import re

import jax
import numpy as np
import pytest

from jax_cudnn_conv import _native
from jax_cudnn_conv._api.activations import NAMES

from ..helpers.handler_model import RESULT, WIDENED, call_handler, epilogue_of, plan_report
from ..helpers.random_cases import random_thin_case
from ..helpers.recipes import check_compiles, check_on_the_cpu, kernels, operands_and_result
from ..helpers.reference import Conv
from ..helpers.support import assert_close
from ..helpers.sweeps import grid, seeds

SAME = ((1, 1), (1, 1))
STEM = Conv((2, 37, 40, 3), (7, 7, 3, 24), (2, 2), ((3, 3), (3, 3)))
HEAD = Conv((2, 19, 23, 72), (3, 3, 72, 3), None, SAME)
# A word of the engine's name, and a pass that has such a recipe.
FEATURES = {
    "_u2_": ("fprop", STEM),
    "_col2im7": ("dgrad", STEM),
    "_col2im3": ("fprop", HEAD),
    "_col2im28": ("dgrad", Conv((2, 200, 1), (83, 1, 40), None, ((41, 30),))),
    "_col2im19": ("fprop", Conv((2, 200, 24), (131, 24, 3), None, ((9, 70),))),
    "_rows": ("fprop", Conv((1, 32, 32, 16), (5, 5, 16, 8), None, ((2, 2), (2, 2)))),
    "_unsplit": ("wgrad", Conv((1, 4, 4, 72), (3, 3, 72, 40))),
    "_adjoint": ("wgrad", HEAD),
    "_split": ("fprop", Conv((1, 4, 4, 520), (3, 3, 520, 40))),
    "_streamed": ("fprop", Conv((2, 2300, 16), (2100, 16, 8))),
    "_staged": ("fprop", Conv((3, 30, 31, 5), (3, 1, 5, 35))),
    "_g[2-8]_": ("dgrad", Conv((2, 9, 12, 36), (3, 3, 6, 72), (2, 2), SAME, groups=6)),
}


def draw(seed, pass_, dtypes, most, multiprocessors):
    rng = np.random.default_rng([seed, 77])
    case, dtype = random_thin_case(rng, most), dtypes[seed % len(dtypes)]
    changes = dict(WIDENED) if dtype != "float32" and rng.random() < 0.2 else {}
    if pass_ != "wgrad" and rng.random() < 0.4:
        changes |= epilogue_of(
            rng.choice(NAMES).item(), rng.integers(2), rng.choice([1, case.x[0]]).item()
        )
    if pass_ != "wgrad":
        changes |= {"outputs_last": int(rng.random() < 0.8)}
    # For few multiprocessors, small layers get large tiles.
    count = multiprocessors or int(rng.choice([1, 4, 132]))
    return rng, *kernels(case, pass_, dtype, count, "thin", **changes)


@pytest.mark.parametrize("pass_", RESULT)
@pytest.mark.parametrize("seed", seeds(3, 100, "THIN_CASES"))
def test_the_source_is_right_on_the_cpu(tmp_path, seed, pass_):
    check_on_the_cpu(tmp_path, *draw(seed, pass_, ["bfloat16", "bfloat16", "float32"], 1e6, None))


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_compiles_and_is_right_on_the_cpu(tmp_path, rng, feature):
    pass_, case = FEATURES[feature]
    count = 132 if feature == "_split" else 1
    attributes, proposed = kernels(case, pass_, "bfloat16", count, "thin")
    recipe = next(r for r in proposed if re.search(feature, r["name"]))
    check_compiles(recipe, ("80", "90", "120")[len(feature) % 3])
    check_on_the_cpu(tmp_path, rng, attributes, [recipe])


@pytest.mark.parametrize("case", [STEM, HEAD])
def test_a_long_weight_gradient_adds_up_several_runs(tmp_path, rng, case):
    attributes, proposed = kernels(case, "wgrad", "bfloat16", 132, "thin", **WIDENED)
    recipe = max(proposed, key=lambda recipe: recipe["steps"])
    assert recipe["steps"] > 4
    # The schedule ends in `run` and `min_blocks`.
    text, count = re.subn(r"\d+(, \d+, \};)", r"2\1", recipe["files"]["specialisation.h"])
    assert count == 1
    recipe["files"]["specialisation.h"] = text
    check_on_the_cpu(tmp_path, rng, attributes, [recipe])


@grid(
    pass_=RESULT,
    case=[
        Conv((1, 2**28, 1), (2**19, 1, 1)),
        Conv((2**20, 16, 16, 3), (3, 3, 3, 4096), (1, 64)),
        Conv((1, 900, 900, 5), (3, 3, 5, 7), (2, 3), None, (301, 200)),
        Conv((1, 1, 1, 1, 2**14), (1, 1, 1, 2**14, 2**14)),
    ],
)
def test_a_layer_that_is_covered_has_a_recipe(pass_, case):
    attributes, proposed = kernels(case, pass_, "float32", family="thin")
    families = [family for family, *_ in _native.estimate(attributes, 80, "any/kernel")[1]]
    assert bool(proposed) == ("thin" in families)
    assert proposed or pass_ == "dgrad"


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(12, 200, "THIN_CASES"))
def test_random_geometries(seed):
    for pass_ in RESULT:
        dtypes, cores = ["bfloat16", "float16", "float32"], jax.devices()[0].core_count
        rng, attributes, proposed = draw(seed, pass_, dtypes, [3e6, 2e8][seed % 2], cores)
        operands, expected = operands_and_result(rng, attributes)
        attributes |= {
            "engine": proposed[rng.integers(len(proposed))]["name"],
            "workspace_bytes": 32 << 20,
        }
        result = call_handler(attributes, *operands)
        assert_close(result, expected, "tf32" if attributes["dtype"] == "float32" else None)
        report = plan_report(attributes)
        assert (report["engine"], report["refusals"]) == (attributes["engine"], [])


@pytest.mark.gpu
def test_a_partly_unrolled_loop_gathers_the_right_weights(rng):
    """NVRTC once dropped a division there, in one of this layer's recipes."""
    case = Conv((2, 5, 6, 7, 8), (3, 3, 3, 8, 16), None, ((1, 1),) * 3)
    attributes, proposed = kernels(case, "fprop", "float32", jax.devices()[0].core_count, "thin")
    operands, expected = operands_and_result(rng, attributes)
    assert proposed
    for recipe in proposed:
        assert_close(
            call_handler(attributes | {"engine": recipe["name"]}, *operands), expected, "tf32"
        )
