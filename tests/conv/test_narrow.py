"""Our kernels for groups of 2 to 32 channels, on the GPU."""

import jax
import numpy as np
import pytest

import jax_cudnn_conv as jcc

from ..helpers.handler_model import RESULT
from ..helpers.random_cases import random_narrow_case
from ..helpers.recipes import kernels
from ..helpers.support import assert_close, drop_in, run, tensors, three_passes
from ..helpers.sweeps import seeds

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", seeds(12, 60, "NARROW_CASES"))
def test_random_geometries(seed):
    rng = np.random.default_rng(2000 + seed)
    case = random_narrow_case(rng)
    data = tensors(rng, case, ["bfloat16", "float16"][seed % 2])
    expected, cores = case.passes(*data), jax.devices()[0].core_count
    # They take no strided input gradient.
    for index in range(0, 3, 1 if max(case.strides) == 1 else 2):

        def one_pass(*data, index=index):
            return three_passes(drop_in(case))(*data)[index]

        _, proposed = kernels(case, list(RESULT)[index], data[0].dtype.name, cores, "narrow")
        with jcc.options(engine=proposed[rng.integers(len(proposed))]["name"], rewrites=False):
            assert_close(run(one_pass, *data, engines="narrow"), expected[index])
