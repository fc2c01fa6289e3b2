"""`accelerate(fn)` against `fn`, on drawn programs. DRAWN_PROGRAMS sets their number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cudnn_conv import accelerate

from ..helpers.drawn_programs import NO_GRADIENT, draw_mixed_precision, draw_program
from ..helpers.support import on_cpu
from ..helpers.sweeps import seeds


def with_gradients(function):
    def loss(*arguments):
        results = function(*arguments)
        # Each element has a weight of its own, so that one in the wrong place shows.
        weighed = (y * jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape) for y in results)
        return sum(map(jnp.sum, weighed)), results

    return jax.grad(loss, (0, 1), has_aux=True)


KEPT = (848, 992, 2259, 3500, 4173)  # Each of these has found a fault.


@pytest.mark.parametrize("seed", sorted({*seeds(18, 5000, "DRAWN_PROGRAMS"), *KEPT}))
def test_values_and_gradients_are_the_plain_functions(seed):
    with on_cpu(), jax.enable_x64(True):
        function, arguments, story = draw_program(np.random.default_rng([15, seed]))
        print(*story, sep="\n")
        transform = (lambda f: f) if NO_GRADIENT in str(story) else with_gradients
        plain = transform(function)
        fast = jax.jit(transform(accelerate(function)) if seed % 3 else accelerate(plain))
        assert "conv_general_dilated[" not in str(fast.trace(*arguments).jaxpr)
        # In one program, what the two have in common is compiled once.
        results, expected = jax.jit(lambda *a: (fast(*a), plain(*a)))(*arguments)
    for got, want in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        # A cast rounds a gradient to float32 at the least.
        np.testing.assert_allclose(got, want, 1e-6, 1e-6, equal_nan=False, strict=True)


@pytest.mark.parametrize("seed", seeds(8, 300))
def test_a_program_in_mixed_precision_is_the_plain_function(seed):
    function, arguments, story = draw_mixed_precision(np.random.default_rng([16, seed]))
    print(story)

    def with_pullback(function, *arguments):
        results, pullback = jax.vjp(function, *arguments)
        return results, pullback(
            [jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype) for y in results]
        )

    with on_cpu():
        got, want = jax.jit(
            lambda *a: [with_pullback(f, *a) for f in (accelerate(function), function)]
        )(*arguments)
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert a.dtype == b.dtype
        a, b = np.float64(a), np.float64(b)
        assert np.linalg.norm(a - b) <= 0.02 * max(np.linalg.norm(b), 1)
