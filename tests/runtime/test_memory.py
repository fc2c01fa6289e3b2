"""Tuning where memory is short, or comes without pools. `tests.stress.low_memory` fills a GPU."""

import jax
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv import _native
from jax_cudnn_conv._native import hooks

from ..helpers.processes import in_a_new_process
from ..helpers.reference import Conv
from ..helpers.support import assert_close, check_passes, drop_in, tensors, three_passes

pytestmark = pytest.mark.gpu

DENSE = Conv((4, 14, 18, 32), (3, 3, 32, 64), (2, 1), ((0, 1), (1, 1)))
DEPTHWISE = Conv((2, 9, 12, 24), (3, 3, 1, 24), groups=24)


def lack(*things):
    check_passes(np.random.default_rng(0), Conv((2, 9, 8), (3, 8, 8)), "float16")
    for thing in things:
        hooks.pretend_to_lack(thing)


def tune_without(*things):
    """Returns how many runs the tuner made, and whether it has timed engines."""
    lack(*things)
    rng, before = np.random.default_rng(0), hooks.counters()["trials"]
    for case in DENSE, DEPTHWISE:
        check_passes(rng, case, "float16")
    check_passes(rng, DENSE, "tf32")
    (entry,) = jcc.explain(drop_in(DENSE), *tensors(rng, DENSE, "float16")[:2])
    return hooks.counters()["trials"] - before, bool(entry.candidates)


def test_without_memory_pools_the_driver_still_lends_memory():
    outcome = in_a_new_process(tune_without, "memory pools", "XLA's memory")
    assert (outcome.result[1], outcome.warnings) == (True, [])


def test_on_a_full_gpu_each_engine_is_checked_in_host_memory():
    outcome = in_a_new_process(tune_without, "GPU memory", "XLA's memory")
    (warning,) = outcome.warnings
    assert outcome.result == [9, False]
    assert "checked in host memory" in warning


def run_a_wrong_engine_and_then_lack_all_memory():
    lack("GPU memory", "XLA's memory")
    data = tensors(np.random.default_rng(0), DENSE)
    passes = three_passes(drop_in(DENSE, precision="highest"))
    if _native.cudnn_version() // 100 == 919:
        with jcc.options(engine="wgrad/eng1"), pytest.raises(Exception, match="a wrong result"):
            jax.block_until_ready(jax.jit(lambda *data: passes(*data)[2])(*data))
    with jcc.options(fallback="error"):
        assert_close(jax.jit(lambda *data: passes(*data)[0])(*data), DENSE.forward(*data[:2]))
        hooks.pretend_to_lack("host memory")
        with pytest.raises(Exception, match="must be checked before it runs"):
            jax.block_until_ready(jax.jit(passes)(*data))


def test_no_engine_runs_unchecked():
    assert in_a_new_process(run_a_wrong_engine_and_then_lack_all_memory).warnings
