"""Max pooling under `accelerate` against lax's own, on the same device."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_conv as jcc
from jax_cudnn_conv import accelerate

from ..helpers.support import as_on_cuda, assert_close, lower_for_cuda, normal, on_gpu
from ..helpers.sweeps import seeds


def pool(x, window=(1, 3, 3, 1), strides=(1, 2, 2, 1), padding="SAME", **dilations):
    return lax.reduce_window(x, -np.inf, lax.max, window, strides, padding, **dilations)


def with_pullback(function):
    def passes(x, dy):
        y, pullback = jax.vjp(function, x)
        return y, *pullback(dy)

    return passes


@pytest.mark.jax_range
@pytest.mark.parametrize("seed", seeds(16 if on_gpu() else 6, 400))
def test_ties_and_nans_go_where_lax_sends_them(seed):
    rng = np.random.default_rng([seed, 21])
    rank, first = 1 + seed % 3, seed % 2
    strides = rng.integers(1, 4, rank)
    window = np.minimum(rng.integers(1, 4, rank), 2 * strides)
    sizes, padding = rng.integers(3, 9, rank), rng.integers(0, 3, (rank, 2))

    def placed(spatial, batch, channels):
        return (
            (batch, channels, *spatial.tolist()) if first else (batch, *spatial.tolist(), channels)
        )

    function = partial(
        pool, window=placed(window, 1, 1), strides=placed(strides, 1, 1),
        padding=[tuple(ends) for ends in placed(padding, (0, 0), (0, 0))],
    )  # fmt: skip
    dtype = jnp.dtype(["float32", "bfloat16", "float16", "float32"][seed % 4])
    values = [-np.inf, -1, -0.0, 0, 1, np.inf, np.nan]
    x = rng.choice(values, placed(sizes, 2, 3), p=[0.2, 0.2, 0.1, 0.1, 0.25, 0.05, 0.1])
    # Small whole numbers, so that sums are exact in any order.
    dy = rng.integers(1, 9, jax.eval_shape(function, x).shape)
    data = x.astype(dtype), dy.astype(dtype)
    expected = jax.jit(with_pullback(function))(*data)
    for fast in with_pullback(accelerate(function)), accelerate(with_pullback(function)):
        assert "scatter" not in lower_for_cuda(fast, *data)
        with as_on_cuda():
            results = jax.jit(fast)(*data)
        for got, want in zip(results, expected, strict=True):
            np.testing.assert_array_equal(np.float32(got), np.float32(want))


def loss(function):
    return lambda x: jnp.sum(jnp.sin(function(x * x)))


TRANSFORMS = {
    "eager": lambda f: f,
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (jnp.cos(x),)),
    "second order": lambda f: jax.grad(loss(jax.grad(loss(f)))),
    "forward over reverse": lambda f: jax.hessian(loss(f)),
    "jacobian": jax.jacrev,
    "vmap": lambda f: lambda x: jax.vmap(jax.grad(loss(f)), 2, 1)(jnp.stack([x, 1 - x], 2)),
    "checkpoint": lambda f: jax.grad(loss(jax.checkpoint(f))),
    "scan": lambda f: jax.grad(loss(lambda x: lax.map(f, jnp.stack([x, 1 - x])))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(rng, name):
    x, transform = normal(rng, (1, 5, 4, 2)), TRANSFORMS[name]
    # lax's own forward mode drops half of the bits, but for those in a gradient.
    reference = lambda x: jnp.stack(  # noqa: E731
        [padded[:, i : i + 5 : 2, j : j + 3 : 2] for i in range(3) for j in range(3)
         for padded in [jnp.pad(x, ((0, 0), (1, 1), (0, 1), (0, 0)), constant_values=-np.inf)]]
    ).max(0)  # fmt: skip
    fast = transform(accelerate(pool))
    with as_on_cuda():
        got = (fast if name == "eager" else jax.jit(fast))(x)
    assert_close(got, jax.jit(transform(reference))(x))


def test_a_forward_pass_alone_is_laxs():
    assert "reduce_window" in lower_for_cuda(accelerate(pool), jnp.ones((2, 8, 8, 4)))


@pytest.mark.parametrize(
    ("changes", "how"),
    [
        ({}, ": a byte for each window"),
        ({"base_dilation": (1, 2, 1, 1)}, "left to XLA, as it is dilated"),
        ({"window": (1, 6, 6, 1), "strides": (1, 6, 6, 1)}, "over 32 taps"),
        ({"window": (1, 5, 5, 1), "strides": (1, 1, 1, 1)}, "over 9 windows share a position"),
    ],
)
def test_explain_says_what_became_of_it(rng, changes, how):
    function, x = partial(pool, **changes), normal(rng, (2, 8, 8, 4))
    fast = jax.grad(loss(accelerate(function)))
    report = jcc.explain(fast, x)
    (found,) = report.neighbours
    assert (found.kind, found.taken) == ("max pooling", not changes)
    assert found.source.startswith("test_pooling.py")
    assert how in " ".join(str(report.details()).split())
    # For the gradient, JAX itself spreads a dilated input out.
    assert ("scatter" in lower_for_cuda(fast, x)) == ("window" in changes)
    with as_on_cuda():
        assert_close(jax.jit(fast)(x), jax.jit(jax.grad(loss(function)))(x))
