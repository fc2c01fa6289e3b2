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
    # A strided input gradient is left to cuDNN.
    covered = slice(None, None, 1 if max(case.strides) == 1 else 2)
    # With one group there may be rivals, which come after it.
    with jcc.options(autotune=case.groups > 1):
        results = run(lambda *d: three_passes(drop_in(case))(*d)[covered], *data, engines="narrow")
    assert_close(results, case.passes(*data)[covered])
