"""The gradients of float32 parameters for 16-bit layers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cudnn_conv import accelerate

from ..helpers.imagined import planned_for
from ..helpers.support import (
    channels_last,
    handler_calls,
    normal,
    on_cpu,
    on_gpu,
    on_hopper,
    run,
)

pytestmark = pytest.mark.skipif(on_gpu() and not on_hopper(), reason="they are planned for Hopper")


@pytest.fixture(autouse=True)
def on_an_h100():
    with planned_for(90):
        yield


def loss(layers, x):
    for w, bias in layers:
        y = lax.conv_general_dilated(
            x, w.astype(x.dtype), (1, 1), "SAME", None, None, channels_last(2)
        )
        x = jnp.tanh(y + bias.astype(x.dtype).reshape(1, 1, 1, -1))
    return jnp.square(x.astype("float32")).sum()


def draw(rng):
    layers = [(normal(rng, (3, 3, 128, 128)) / 34, normal(rng, (128,))) for _ in range(3)]
    return layers, normal(rng, (4, 20, 20, 128), "bfloat16")


def test_the_gradients_are_right(rng):
    step, (layers, x) = jax.grad(accelerate(loss)), draw(rng)
    with on_cpu():
        expected = jax.jit(jax.grad(loss))(layers, np.float32(x))
    for got, want in zip(*map(jax.tree.leaves, (run(step, layers, x), expected)), strict=True):
        np.testing.assert_allclose(got, want, 0.05, 0.05 * np.sqrt(np.mean(want**2)))


def test_a_gradient_is_float32_at_once_only_if_nothing_else_reads_it(rng):
    def result_dtypes(step):
        calls = [call for call in handler_calls(step, *draw(rng)) if 'pass = "wgrad"' in call]
        return [re.search(r'result_dtype = "(\w+)"', call)[1] for call in calls]

    gradient = jax.grad(accelerate(loss))
    assert result_dtypes(gradient) == ["float32"] * 3
    assert (
        result_dtypes(lambda p, x: jax.tree.map(jnp.subtract, p, gradient(p, x)))
        == ["bfloat16"] * 3
    )
