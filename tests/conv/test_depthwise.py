"""Our depthwise kernels on the GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv import _native

from ..helpers.random_cases import random_depthwise_case
from ..helpers.reference import Conv
from ..helpers.support import assert_close, check_passes, drop_in, run, tensors, three_passes
from ..helpers.sweeps import seeds

pytestmark = pytest.mark.gpu

DTYPES = ["bfloat16", "float16", "float32"]
CASE = Conv((4, 19, 26, 40), (5, 3, 1, 40), (2, 1), ((1, 2), (1, 1)), groups=40)


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize("seed", seeds(18, 100, "DEPTHWISE_CASES"))
def test_random_geometries(seed):
    rng = np.random.default_rng(1000 + seed)
    check_passes(rng, random_depthwise_case(rng), DTYPES[seed % 3], engines="/kernel")


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(
    ("dtype", "case"),
    [
        ("bfloat16", Conv((2, 33, 40, 16), (31, 31, 1, 16), None, ((15, 15),) * 2, groups=16)),
        ("float16", Conv((2, 900, 24), (401, 1, 24), None, ((400, 0),), groups=24)),
        ("float32", Conv((2, 70, 131, 3), (11, 11, 1, 3), groups=3)),
        ("bfloat16", Conv((2, 5, 7, 8), (16, 16, 1, 8), None, ((11, 11),) * 2, None, (8, 8), 8)),
    ],
)
def test_large_windows(rng, dtype, case):
    check_passes(rng, case, dtype, engines="/kernel")


def cudnn_may_race():
    """Earlier versions can mix up depthwise layers."""
    return _native.cudnn_version() >= 92400


def test_both_families_are_timed_and_can_be_named(rng):
    x, w, _ = tensors(rng, CASE, "float16")
    (entry,) = jcc.explain(drop_in(CASE), x, w)
    last_of_family = {"/kernel" in c.engine: c.engine for c in entry.candidates}
    assert len(last_of_family) == 1 + cudnn_may_race()
    for name in last_of_family.values():
        with jcc.options(engine=name):
            assert_close(run(drop_in(CASE), x, w, engines=name), CASE.forward(x, w))


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize("index", range(3))
def test_unrolled_tiles_and_sweeps_are_right_whichever_is_faster(rng, index):
    def one_pass(*data):
        return three_passes(drop_in(CASE))(*data)[index]

    data = tensors(rng, CASE, "float16")
    (entry,) = jcc.explain(one_pass, *data)
    last_of_kind = {"sweep" in c.engine: c.engine for c in entry.candidates}
    assert len(last_of_kind) == 2
    for name in last_of_kind.values():
        with jcc.options(engine=name):
            assert_close(run(one_pass, *data, engines=name), CASE.passes(*data)[index])


@pytest.mark.usefixtures("forced")
def test_layers_whose_kernels_are_compiled_together_each_get_their_own(rng):
    """It avoids `run`, whose `explain` would tune the passes one by one beforehand."""
    cases = [Conv((2, 9, 11 + k, 16), (k, 2, 1, 16), groups=16) for k in (2, 3, 4, 2)]
    data = [tensors(rng, case) for case in cases]

    def model(data):
        return [three_passes(drop_in(case))(*d) for case, d in zip(cases, data, strict=True)]

    assert_close(jax.jit(model)(data), [c.passes(*d) for c, d in zip(cases, data, strict=True)])
    report = jcc.explain(model, data)
    assert ["/kernel" in entry.engine and entry.launches > 0 for entry in report] == [True] * 12


def test_cudnns_good_engine_is_reached_behind_its_hopeless_ones():
    if not cudnn_may_race():
        pytest.skip("needs cuDNN 9.24")
    case = Conv((64, 56, 56, 96), (7, 7, 1, 96), None, ((3, 3), (3, 3)), groups=96)
    shapes = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in (case.x, case.w, case.y)]
    both = jcc.explain(three_passes(drop_in(case)), *shapes)
    with jcc.options(engine="cudnn"):
        alone = jcc.explain(three_passes(drop_in(case)), *shapes)
    assert len(both) == 3
    for raced, best in zip(both, alone, strict=True):
        kinds = {c.engine.split("_")[0] for c in raced.candidates}
        assert best.engine.split("_")[0] in kinds, (sorted(kinds), raced.refusals)


@pytest.mark.parametrize("engine", ["auto", "cudnn"])
def test_no_engine_gets_to_launch_a_kernel_for_each_of_very_many_groups(rng, engine):
    case = Conv((2, 5, 4, 70001), (3, 3, 1, 70001), groups=70001)
    with jcc.options(engine=engine):
        check_passes(rng, case, "bfloat16")
        report = jcc.explain(drop_in(case), *tensors(rng, case, "bfloat16")[:2])
    is_asked = engine == "cudnn" or cudnn_may_race()
    reason = "launches a kernel for each group" if is_asked else "known to be wrong here"
    assert reason in str(report[0].refusals)


def test_without_autotuning_a_kernel_runs(rng):
    with jcc.options(autotune=False):
        check_passes(rng, CASE, "bfloat16", engines="/kernel")


@pytest.mark.usefixtures("forced")
def test_more_than_2_to_the_31_elements(rng):
    """Every example but the last is zero, so the last one's reference serves for all."""
    case = Conv((1, 4100, 512), (4, 1, 512), None, ((3, 0),), groups=512)
    batch = 2**31 // (4100 * 512) + 2
    if jax.devices()[0].memory_stats()["bytes_limit"] < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")

    def last_example(x, w, dy):
        x, dy = (jnp.pad(a, ((batch - 1, 0), (0, 0), (0, 0))) for a in (x, dy))
        y, dx, dw = three_passes(drop_in(case))(x, w, dy)
        return y[-1:], dx[-1:], dw

    data = tensors(rng, case, "bfloat16")
    with jcc.options(autotune=False):
        assert_close(jax.jit(last_example)(*data), case.passes(*data))
