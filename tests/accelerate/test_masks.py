"""The mask of a residual block's last activation, which is kept in bits for the gradient."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cudnn_conv import accelerate, options

from ..helpers.imagined import planned_for
from ..helpers.support import channels_last, normal, on_cpu, on_gpu, on_hopper, regions, run
from ..helpers.sweeps import grid

pytestmark = pytest.mark.skipif(on_gpu() and not on_hopper(), reason="only its kernels read bits")


@pytest.fixture(autouse=True)
def on_an_h100():
    with planned_for(90), options(autotune=False):
        yield


def conv(x, w):
    return lax.conv_general_dilated(
        x, w.astype(x.dtype), (1, 1), "SAME", None, None, channels_last(2)
    )


def norm(x):
    return jax.nn.standardize(x.astype("float32"), (0, 1, 2)).astype(x.dtype)


def residual(activation, y, x):
    return activation(norm(y) + x)


def step_of(end, wrap=accelerate):
    def loss(x, w, v, cotangent):
        y = end(conv(x, w), x)
        return jnp.vdot(conv(y, v) + y, cotangent)

    return jax.grad(wrap(loss), (0, 1, 2))


def draw(rng, dtype="float32", channels=128):
    """The residual is so far from zero that no rounding turns a sign."""
    shape, kernel = (4, 63, 66, channels), (1, 1, channels, channels)
    x = jnp.asarray(rng.choice([-8, 8], shape) + rng.standard_normal(shape) / 4, dtype)
    return x, normal(rng, kernel) / 11, normal(rng, kernel) / 11, normal(rng, shape, dtype)


def check(end, arguments):
    with on_cpu():
        expected = jax.jit(step_of(end, lambda f: f))(*(a.astype("float32") for a in arguments))
    for got, want in zip(run(step_of(end), *arguments), expected, strict=True):
        np.testing.assert_allclose(np.float32(got), want, 0.03, 0.05 * np.sqrt(np.mean(want**2)))


def instructions(end, arguments):
    return {word for region in regions(step_of(end), *arguments) for word in region}


@grid(activation=[jax.nn.relu, jax.nn.leaky_relu], dtype=["float32", "bfloat16"])
def test_the_gradient_reads_bits(rng, activation, dtype):
    end, arguments = partial(residual, activation), draw(rng, dtype)
    assert instructions(end, arguments) >= {"pack", "bits"}
    check(end, arguments)


@pytest.mark.parametrize(
    ("end", "channels"),
    [
        (partial(residual, jax.nn.relu), 96),
        (lambda y, x: jax.nn.relu(y / 64 + x), 128),
        (lambda y, x: jnp.square(residual(jax.nn.relu, y, x)), 128),
    ],
    ids=["channels that fill no row", "an epilogue's result", "a value that the gradient needs"],
)
def test_other_masks_are_read_from_their_tensors(rng, end, channels):
    arguments = draw(rng, channels=channels)
    assert not instructions(end, arguments) & {"pack", "bits"}
    check(end, arguments)
