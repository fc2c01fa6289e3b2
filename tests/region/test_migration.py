"""Calls that released versions have stored, with a norm's sums in the place of a region.

The tests of the kernels in tests/conv run such calls with every bias, residual and activation.
"""

import jax
import numpy as np
import pytest

from jax_cudnn_conv._api.activations import NAMES
from jax_cudnn_conv._native import hooks

from ..helpers.handler_model import attributes_of, compute
from ..helpers.reference import Conv
from ..helpers.region_runs import POLICY, everywhere, recipes_of, run_call
from ..helpers.support import ACTIVATIONS, assert_close, normal, on_cpu
from ..helpers.sweeps import grid

SHAPE, SLOPE = (3, 50, 8), 0.375
ALONE = POLICY | {"version": 1, "shape": SHAPE, "dtype": "float32", "tally_rows": 3}


def tangent(name, z, dz):
    sloped = lambda z: getattr(jax.nn, name)(z, SLOPE)  # noqa: E731
    function = sloped if name in ("leaky_relu", "elu") else ACTIVATIONS.get(name, lambda z: z)
    with on_cpu(), jax.enable_x64(True):
        return np.asarray(jax.jvp(function, (np.float64(z),), (np.float64(dz),))[1])


@everywhere
@grid(name=["none", *NAMES], other=[0, 1], reads_output=[0, 0, 1])
def test_the_sums_of_a_norms_gradient(tmp_path, rng, where, name, other, reads_output):
    attributes = ALONE | {"other": other, "stores": 1, "tally": "gradient", "gate": name}
    attributes |= {"gate_slope": SLOPE, "reads_output": reads_output, "input_dtype": "float32"}
    values, (x, output) = (
        [normal(rng, SHAPE) for _ in range(1 + other)],
        3 * normal(rng, (2, *SHAPE)),
    )
    centre, scale, shift = small = normal(rng, (3, 3, 1, 8))
    operands = [*values, x, *small[:, :, 0], *([output] if reads_output else [])]
    recipe = hooks.separate_recipe(attributes, 2)
    results = run_call(tmp_path, where, attributes, recipe, operands, counts=(1, 2))
    g = tangent(name, output if reads_output else (x - centre) * scale + shift, sum(values))
    assert_close(results, [g, g.sum(1), (g * (x - centre)).sum(1)])


@everywhere
@pytest.mark.parametrize("remainders", [0, 1])
def test_moments_after_a_bias(tmp_path, rng, where, remainders):
    case = Conv(SHAPE, (3, 1, 8), groups=8)
    own = {
        "version": 5 + remainders,
        "tally": "moments",
        "tally_rows": 1,
        "bias": 1,
        "outputs_last": 1,
    }
    own |= {"remainders": 1} if remainders else {}
    attributes = attributes_of(case, "fprop", "float32", **POLICY | own)
    operands = [normal(rng, shape) for shape in (case.x, case.w, (8,))]
    recipe = recipes_of(attributes, "depthwise", 2)[0]
    results = run_call(tmp_path, where, attributes, recipe, operands, counts=(1, 2 + remainders))
    y = np.float64(compute(attributes, *operands))
    assert_close(results[:3], [y, y.mean((0, 1))[None], y.var((0, 1))[None]])
    assert all(abs(remainder).max() < 1e-6 for remainder in results[3:])


@everywhere
@pytest.mark.parametrize("splits", [1, 2])
def test_moments_in_the_workspace_that_a_release_gave_them(tmp_path, rng, where, splits):
    """Its parts were half as large."""
    x = normal(rng, (3, 4000, 8)) + 5
    attributes = ALONE | {"shape": x.shape, "other": 0, "stores": 0, "tally": "moments"}
    attributes |= {"workspace_bytes": 3 * splits * (8 + 1) * 8}
    recipe = hooks.separate_recipe(attributes, 8)
    results = run_call(tmp_path, where, attributes, recipe, [x], counts=(0, 2))
    assert_close(results, [np.float64(x).mean(1), np.float64(x).var(1)])
    assert len(recipe["launches"]) == 1
