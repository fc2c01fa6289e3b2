"""Our dense weight gradient on the GPU, called as a fold calls it."""

import jax
import numpy as np
import pytest

from ..helpers.handler_model import WIDENED, attributes_of, call_handler, compute, plan_report
from ..helpers.random_cases import random_dense_case
from ..helpers.recipes import kernels
from ..helpers.support import assert_close, normal
from ..helpers.sweeps import seeds

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", seeds(12, 200, "DENSE_CASES"))
def test_random_geometries(seed):
    rng = np.random.default_rng(3000 + seed)
    case, dtype = random_dense_case(rng), ["bfloat16", "float16"][seed % 2]
    attributes = attributes_of(case, "wgrad", dtype, **WIDENED, workspace_bytes=32 << 20)
    x, dy = normal(rng, case.x, dtype), normal(rng, case.y, dtype)
    expected = compute(attributes | {"result_dtype": "float64"}, x, dy)
    _, proposed = kernels(case, "wgrad", dtype, jax.devices()[0].core_count, **WIDENED)
    assert ["kernel_dense" in recipe["name"] for recipe in proposed] == [True] * 5
    for recipe in proposed:  # By name, as on Hopper another family would win the race.
        attributes["engine"] = recipe["name"]
        assert_close(call_handler(attributes, x, dy), expected)
        report = plan_report(attributes)
        assert (report["engine"], report["refusals"]) == (recipe["name"], [])
