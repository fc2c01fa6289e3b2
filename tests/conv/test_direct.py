"""The direct kernels: their source on the CPU, and every schedule that is proposed on a GPU."""

import jax
import numpy as np
import pytest

from jax_cudnn_conv._api.activations import NAMES

from ..helpers.handler_model import RESULT, WIDENED, call_handler, epilogue_of, plan_report
from ..helpers.random_cases import random_direct_case
from ..helpers.recipes import check_compiles, check_on_the_cpu, kernels, operands_and_result
from ..helpers.reference import Conv
from ..helpers.support import assert_close, check_passes
from ..helpers.sweeps import seeds


def drawn(rng, dtypes, multiprocessors):
    """Yields the attributes and the recipes of each pass of a layer."""
    case, dtype = random_direct_case(rng), str(rng.choice(dtypes))
    for pass_ in RESULT:
        changes = dict(WIDENED) if dtype != "float32" and rng.random() < 0.3 else {}
        if pass_ != "wgrad" and rng.random() < 0.6:
            rows = int(rng.choice([1, case.x[0]]))
            changes |= epilogue_of(str(rng.choice(NAMES)), int(rng.integers(2)), rows)
        changes |= {"outputs_last": int(rng.random() < 0.7), "workspace_bytes": 16 << 20}
        yield kernels(case, pass_, dtype, multiprocessors, "direct", **changes)


@pytest.mark.parametrize("seed", seeds(6, 150, "DIRECT_CASES"))
def test_the_source_is_right_on_the_cpu(tmp_path, seed):
    rng = np.random.default_rng([seed, 20])
    # For few multiprocessors, small layers get large tiles.
    for attributes, proposed in drawn(rng, ["float32", "bfloat16"], int(rng.choice([1, 4, 132]))):
        check_on_the_cpu(tmp_path, rng, attributes, proposed)


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("pass_", RESULT)
def test_a_tensor_of_over_2_to_the_31_elements_gets_wide_indices(pass_):
    case = Conv((700, 256, 256, 64), (3, 3, 64, 3))
    kernel, *_ = kernels(case, pass_, "float16", family="direct")[1]
    assert "using Index = long long" in kernel["files"]["specialisation.h"]
    check_compiles(kernel, "90")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(8, 150, "DIRECT_CASES"))
def test_random_layers_on_every_schedule(seed):
    rng, dtypes = np.random.default_rng([seed, 21]), ["float32", "bfloat16", "float16"]
    for attributes, proposed in drawn(rng, dtypes, jax.devices()[0].core_count):
        operands, expected = operands_and_result(rng, attributes)
        assert proposed
        for recipe in proposed:
            attributes["engine"] = recipe["name"]
            assert_close(call_handler(attributes, *operands), expected)
            assert plan_report(attributes)["engine"] == recipe["name"]


@pytest.mark.usefixtures("forced")
def test_a_thin_layer_without_tf32_runs_on_them_from_the_api(rng):
    case = Conv((5, 19, 23, 3), (5, 3, 3, 20), (2, 1), ((2, 1), (1, 1)))
    check_passes(rng, case, "float32", engines="kernel_direct")
