"""Norms over the channels, pooling and padding, which run in regions that go by cells."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

from jax_cudnn_conv import accelerate, explain, options

from ..helpers.cell_blocks import BETWEEN, draw, in_tiles, two_layers
from ..helpers.support import large_operations, lower_for_cuda, on_cpu, regions, run
from ..helpers.sweeps import grid

pytestmark = pytest.mark.usefixtures("exact")


def with_pullback(function, x, w, scale):
    y, pullback = jax.vjp(function, x, w, scale)
    return y, pullback(y)


def step_of(between):
    return partial(with_pullback, accelerate(partial(two_layers, between)))


def check(between, arguments, bound):
    with on_cpu():
        plain = partial(with_pullback, partial(two_layers, between))
        expected = jax.jit(plain)(*(a.astype("float32") for a in arguments))
    with options(autotune=False):
        results = run(step_of(between), *arguments)
    for got, want in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        scale = np.sqrt(np.nanmean(want**2)) if np.isfinite(want).any() else 0
        np.testing.assert_allclose(np.float32(got), want, bound, bound * scale)


@grid(name=BETWEEN, dtype=["float32", "bfloat16"])
def test_values_and_gradients(rng, name, dtype):
    check(BETWEEN[name][0], draw(rng, dtype), 1e-4 if dtype == "float32" else 0.06)


@pytest.mark.jax_range
@pytest.mark.parametrize("name", BETWEEN)
def test_one_kernel_runs_each_direction_and_xla_reads_no_tensor(rng, name):
    (between, forward, backward), arguments = BETWEEN[name], draw(rng, "bfloat16")
    first, second = (r for r in regions(step_of(between), *arguments) if "input" not in r)
    assert forward in first
    assert backward in second
    left = large_operations(lower_for_cuda(step_of(between), *arguments), arguments[0].shape)
    assert set(left) <= {"dynamic_update_slice", "slice"} if name == "cached frames" else not left


def test_a_pooling_and_a_norm_after_it_share_their_kernels(rng):
    def between(x, scale):
        return BETWEEN["rms norm"][0](in_tiles(x).max((2, 4)), scale)

    arguments = draw(rng, shape=(4, 56, 52, 24))
    first, second = regions(step_of(between), *arguments)
    assert {"window_max", "channel_sum"} <= {*first}
    assert {"channel_sum", "repeat", "sum"} <= {*second}
    check(between, arguments, 1e-4)


def test_a_maximum_is_compared_with_the_very_numbers_that_it_is_of(rng):
    """Were they rounded in two ways, no tap would equal it, and the gradient would be 0 / 0."""

    def between(x, scale):
        return in_tiles(jnp.tanh(0.3 * x) * scale[None, None, None] + 0.1).max((2, 4))

    for shape in (4, 28, 26, 24), (2, 4, 4, 3):
        assert all(
            np.isfinite(a).all()
            for a in jax.tree.leaves(run(step_of(between), *draw(rng, shape=shape)))
        )


@pytest.mark.parametrize("name", ["rms norm", "max pool", "reflect", "average pool"])
def test_a_nan_goes_where_the_program_takes_it(rng, name):
    x, w, scale = draw(rng)
    check(
        BETWEEN[name][0],
        (x.at[1, 0, 1, 5].set(jnp.nan).at[3, -1, -1, 0].set(jnp.nan), w, scale),
        1e-4,
    )


NEAR_MISSES = {
    "a norm along the width": lambda x, _: jax.nn.standardize(x, 2),
    "a norm of groups": lambda x, _: jax.nn.standardize(x.reshape(*x.shape[:3], 2, -1)).reshape(
        x.shape
    ),
    "a negated halo": lambda x, _: jnp.concatenate([-x[:, :1], x, x[:, :1]], 1)[:, ::-1],
    "a halo out of order": lambda x, _: jnp.concatenate([x[:, 5:6], x[:, :1], x[:, 3:4], x], 1),
    "windows that overlap": lambda x, _: linen.avg_pool(x, (3, 3), (2, 2)),
    "quadrants": lambda x, _: x.reshape(4, 2, 14, 2, 13, -1).max((1, 3)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_keeps_its_meaning(rng, name):
    arguments = draw(rng)
    forward = regions(accelerate(partial(two_layers, NEAR_MISSES[name])), *arguments)
    assert not {"channel_sum", "window_sum", "window_max", "pad"} & {w for r in forward for w in r}
    check(NEAR_MISSES[name], arguments, 1e-4)


@pytest.mark.parametrize("changes", [{"fusion": False}, {"norms": False}, {"engine": "cudnn"}])
def test_an_option_leaves_them_to_xla(rng, changes):
    with options(**changes):
        found = regions(step_of(BETWEEN["rms norm"][0]), *draw(rng))
    assert not [region for region in found if "channel_sum" in region]


def test_explain_names_them(rng):
    report = explain(step_of(BETWEEN["wrap"][0]), *draw(rng))
    assert [(found.kind, found.how) for found in report.neighbours] == [
        ("padding", "in a kernel of its own"),
        ("padding's gradient", "in a kernel of its own"),
    ]


@pytest.mark.parametrize(("dtype", "is_ours"), [("bfloat16", True), ("float32", False)])
def test_an_activation_after_a_norm_is_ours_in_16_bits(rng, dtype, is_ours):
    def between(x, _):
        return jax.nn.silu(jax.nn.standardize(x.astype("float32"), (1, 2)).astype(x.dtype))

    found = regions(accelerate(partial(two_layers, between)), *draw(rng, dtype))
    assert any("logistic" in region for region in found) == is_ours
    check(between, draw(rng, dtype), 0.06)
