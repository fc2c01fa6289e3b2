"""Our kernels for groups of 16 or 32 channels, on the GPU."""

import numpy as np
import pytest

import jax_cudnn_conv as jcc

from ..helpers.random_cases import random_narrow_case
from ..helpers.support import assert_close, drop_in, run, tensors, three_passes
from ..helpers.sweeps import seeds

pytestmark = pytest.mark.gpu


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize("seed", seeds(12, 60, "NARROW_CASES"))
def test_random_geometries(seed):
    rng = np.random.default_rng(2000 + seed)
    case = random_narrow_case(rng)
    data = tensors(rng, case, ["bfloat16", "float16"][seed % 2])
    expected = case.passes(*data)
    # They take no strided input gradient.
    for index in range(0, 3, 1 if max(case.strides) == 1 else 2):

        def one_pass(*data, index=index):
            return three_passes(drop_in(case))(*data)[index]

        (entry,) = jcc.explain(one_pass, *data)
        best = next(c.engine for c in entry.candidates if "narrow" in c.engine)
        with jcc.options(engine=best, rewrites=False):
            assert_close(run(one_pass, *data, engines="narrow"), expected[index])
