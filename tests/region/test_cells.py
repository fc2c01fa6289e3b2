"""Drawn regions that go by cells, against NumPy: emulated, on a GPU, and as XLA would run them."""

import numpy as np
import pytest

from jax_cudnn_conv import _native
from jax_cudnn_conv._native import hooks
from jax_cudnn_conv._region.region import CELL_OPERATIONS, EXTENTS
from jax_cudnn_conv._region.select import SEPARATE_TARGET

from ..helpers.drawn_cells import KINDS, draw_cells
from ..helpers.drawn_regions import draw_operands
from ..helpers.recipes import check_compiles
from ..helpers.region_checks import check, passes_the_tuners_check
from ..helpers.region_model import lines_of
from ..helpers.region_runs import POLICY, everywhere, run_call
from ..helpers.support import normal, on_gpu
from ..helpers.sweeps import seeds


def draw(seed, is_large):
    rng = np.random.default_rng([seed, 34])
    dtypes = ["bfloat16", "float32", "float16"][: 2 + is_large]
    attributes = POLICY | draw_cells(
        rng, KINDS[seed % len(KINDS)], dtypes, 3e6 if is_large else 2e4
    )
    return rng, attributes | {"workspace_bytes": _native.separate_workspace(attributes)}


@everywhere
@pytest.mark.parametrize("seed", seeds(14, 140, "REGION_CASES"))
def test_a_region_that_goes_by_cells(tmp_path, where, seed):
    rng, attributes = draw(seed, where == "gpu")
    print(attributes)
    shape, recipes = attributes["shape"], hooks.cell_recipes(attributes)
    operands = draw_operands(rng, attributes, shape)
    results = run_call(tmp_path, where, attributes, recipes[rng.integers(len(recipes))], operands)
    check(attributes, shape, attributes["dtype"], None, operands, results)


def run(tmp_path, where, region, x, **geometry):
    attributes = POLICY | geometry | {"version": 4, "shape": x.shape, "dtype": x.dtype.name}
    attributes |= {"region": region, "operand_rows": 1, "sum_rows": 1}
    return run_call(tmp_path, where, attributes, hooks.cell_recipes(attributes)[0], [x])


@everywhere
def test_a_nan_stays_in_its_position(tmp_path, rng, where):
    """24 channels leave some lanes idle, and 37 positions some cells."""
    x = normal(rng, (2, 37, 24))
    x[0, 5, 0] = x[1, 36, 23] = np.nan
    (y,) = run(tmp_path, where, "whole float32; channel_sum 0; sub 0 1; store 2", x)
    np.testing.assert_allclose(y, x - x.sum(-1, keepdims=True), atol=1e-5)


@everywhere
def test_the_moments_of_pooled_values_keep_their_digits(tmp_path, rng, where):
    x = normal(rng, (3, 41, 8)) + 1e4
    code = "whole float32; window_max 0; store 1; moments 1"
    y, mean, variance, remainder = run(tmp_path, where, code, x, windows=[3, 2, 1, 21])
    exact = np.float64(y).reshape(1, -1, 8)
    assert np.all(abs(np.float64(mean) + remainder - exact.mean(1)) <= 1e-6 * exact.std(1))
    np.testing.assert_allclose(variance, exact.var(1), 1e-4)


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.skipif(on_gpu(), reason="they have just run")
@pytest.mark.parametrize("seed", seeds(6, 60))
def test_nvrtc_compiles_them(seed):
    check_compiles(hooks.cell_recipes(draw(seed, True)[1])[0], "75" if seed % 2 else "90")


def test_the_drawn_regions_have_every_operation_and_extent():
    words = {line[0] for seed in range(100) for line in lines_of(draw(seed, False)[1])}
    assert words >= {*CELL_OPERATIONS, *EXTENTS} - {"bits"}


@pytest.mark.parametrize("seed", seeds(36, 2000))
def test_the_tuners_check_accepts_the_right_results(seed):
    assert passes_the_tuners_check(draw(seed, False)[1])


GOOD = POLICY | {
    "version": 4,
    "shape": (3, 8, 6, 4),
    "dtype": "float32",
    "operand_rows": 1,
    "sum_rows": 1,
}
POOLING = {"windows": [3, 2, 1, 4, 3, 2, 1, 3]}
PADDING = {"halos": [2, 6, 1, 2, 0, 1, 1, 0, 0, 0, -1, 0]}


@pytest.mark.parametrize("spoiled", range(3))
@pytest.mark.parametrize(
    "changes",
    [
        POOLING
        | {"region": "whole float32; window_max 0; window_winner 0; store 1; store 2; sum 1"},
        POOLING | {"region": "pooled int8; spread float32; exp 1; store 1; store 2; sum 2"},
        PADDING
        | {"region": "folded float32; channel_sum 0; mul 0 1; pad 2; store 2; store 3; sum 2"},
    ],
)
def test_the_tuners_check_finds_a_wrong_store_or_sum(changes, spoiled):
    def spoil(results):
        wrong = (
            results[spoiled] + 1
            if results[spoiled].dtype == np.int8
            else results[spoiled] * np.float32(1.1)
        )
        return [wrong if i == spoiled else result for i, result in enumerate(results)]

    assert passes_the_tuners_check(GOOD | changes)
    assert not passes_the_tuners_check(GOOD | changes, spoil)


POOLED = "whole float32; window_max 0; store 1"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"windows": [3, 2, 1, 4]}, "numbers for each spatial axis"),
        ({"windows": [3, 2, 1, 6, 3, 2, 1, 3]}, "must hold a position"),
        ({"windows": [8, 8, 0, 1, 6, 6, 0, 1]}, "too large"),
        (POOLING | PADDING, "either windows or halos"),
        ({"halos": [3, 6, 1] * 4}, "positions that exist"),
        (POOLING | {"region": POOLED + "; sum 0"}, "cover each of its results once"),
        (POOLING | {"region": "spread float32; store 0"}, "come just before"),
        (
            {"shape": (1, 2, 8192), "region": "whole float32; channel_sum 0; store 1"},
            "too many channels",
        ),
    ],
)
def test_bad_attributes_are_refused(changes, message):
    _native.check_call(SEPARATE_TARGET, GOOD | POOLING | {"region": POOLED})
    with pytest.raises(ValueError, match=message):
        _native.check_call(SEPARATE_TARGET, GOOD | {"region": POOLED} | changes)
