"""A restated norm loses no more digits than the formula that the user wrote."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cudnn_conv import accelerate, explain

from ..helpers.norms import NORMS, SPACE, with_gradients
from ..helpers.support import assert_close, normal, on_cpu
from ..helpers.sweeps import grid

pytestmark = pytest.mark.usefixtures("exact", "through_the_pass")


@pytest.mark.usefixtures("forced")
@grid(
    dtype=["float32", "bfloat16", "float16"],
    name=["linen batch", "keras-like batch", "linen group", "tokens group"],
)
def test_hard_inputs_are_no_worse_than_in_the_users_own_formula(rng, name, dtype):
    """It pools many draws, as in a single one either side's few roundings may happen to cancel."""

    def norm(x, p):
        return NORMS[name](x.astype(p.dtype), p)

    plain, fast = (jax.jit(with_gradients(f)) for f in (norm, accelerate(norm)))
    errors = []
    for _ in range(64):
        x = normal(rng, (1, 37, 41, 8)) + np.float32([1000, 1000, 1000, 1000, 0, 0, 0, 0])
        x[..., 4] = 3
        data = x.astype(jnp.dtype(dtype)), 1 + normal(rng, (2, 1, 1, 1, 8)) / 4
        with on_cpu(), jax.enable_x64(True):
            exact = jax.device_get(plain(*map(np.float64, data)))
        leaves = zip(*map(jax.tree.leaves, (exact, fast(*data), plain(*data))), strict=True)
        errors.append(
            [[np.linalg.norm(np.float64(a) - want) for a in got] for want, *got in leaves]
        )
    ours, theirs = np.linalg.norm(errors, axis=0).T
    np.testing.assert_array_less(ours, 1.2 * theirs)


@pytest.mark.usefixtures("forced")
def test_a_groups_mean_is_rounded_once(rng):
    """The mean of each channel is exact in float32 here, and their sum is not."""

    def norm(x):
        groups = x.astype("float32").reshape(len(x), -1, 2, 16)
        mean = groups.mean((1, 3), keepdims=True)
        return (groups - mean) / groups.std((1, 3), keepdims=True), mean

    x = (normal(rng, (16, 64, 64, 32)) + 1000).astype("float16")
    exact = np.float64(x).reshape(len(x), -1, 2, 16).mean((1, 3), keepdims=True)
    np.testing.assert_array_equal(jax.jit(accelerate(norm))(x)[1], np.float32(exact))


@pytest.mark.usefixtures("forced")
def test_a_centre_need_not_be_the_mean(rng):
    def norm(x):
        centre = x.sum(SPACE, keepdims=True) / 29
        return (x - centre) * lax.rsqrt(((x - centre) ** 2).mean(SPACE, keepdims=True)), centre

    x = normal(rng, (4, 6, 5, 8)) + 3
    assert_close(jax.jit(accelerate(norm))(x), norm(x))
    assert [found.kind for found in explain(accelerate(norm), x).neighbours] == ["moments"]


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize("name", ["linen batch, two passes", "centred instance", "tokens group"])
def test_the_gradient_adds_up_to_zero_as_well_as_the_users_own(rng, name):
    """A weight gradient multiplies that sum by its input's mean, as of a temperature in kelvins."""
    x, p = 288 + normal(rng, (4, 37, 41, 8)) / 20, 1 + normal(rng, (2, 1, 1, 1, 8)) / 4

    def total(norm):
        dx = jax.jit(jax.grad(lambda x: jnp.sum(norm(x, p) ** 4)))(x)
        return abs(np.float64(dx).sum()) / abs(np.float64(dx)).sum()

    assert total(accelerate(NORMS[name])) < max(3 * total(NORMS[name]), 1e-6)
