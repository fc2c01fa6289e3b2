"""Our kernel and XLA each make a part of a norm's gradient, and must read the same roundings."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv._region.select import SEPARATE_TARGET as TARGET

from ..helpers.imagined import imagined_gpu, needs_the_plugin
from ..helpers.processes import in_a_new_process
from ..helpers.support import lower_for_cuda, normal

SHAPE = (64, 7, 7, 256)


def input_gradient(x, cotangent):
    """XLA would rather skip both roundings: of the input, and of the pooling's gradient."""

    def head(x):
        y, *_ = jcc.batch_norm((1.37 * x).astype(jnp.bfloat16), activation="relu")
        return y.astype(jnp.float32).mean((1, 2))

    return jax.vjp(head, x)[1](cotangent)[0]


def roundings_of_each_part():
    """The roundings that our regions read, and those in XLA's last fusion."""
    place = jax.sharding.SingleDeviceSharding(imagined_gpu(90))
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (SHAPE, SHAPE[::3])]
    text = jax.jit(input_gradient, in_shardings=place).lower(*shapes).compile().as_text()
    assert text.count(f'custom_call_target="{TARGET}"') == 2
    name = re.search(r"ROOT .* calls=(%[\w.]+)", text.partition("\nENTRY")[2])[1]
    body = text.partition(f"\n{name} (")[2].partition("\n}")[0]
    ours = sum(region.count("bfloat16") for region in re.findall(r'region = "(.*?)"', text))
    return [ours, len(re.findall(r"= bf16\S+ (?:parameter|convert)\(", body))]


@pytest.mark.plugin
@needs_the_plugin
def test_the_gpu_compiler_skips_the_roundings_that_our_regions_skip():
    assert in_a_new_process(roundings_of_each_part, JAX_PLATFORMS="cpu").result == [0, 0]


@pytest.mark.gpu
def test_a_batch_norms_input_gradient_sums_to_zero(rng):
    x, cotangent = normal(rng, SHAPE), normal(rng, SHAPE[::3])
    assert lower_for_cuda(input_gradient, x, cotangent).count(TARGET) == 2
    dx = np.asarray(jax.jit(input_gradient)(x, cotangent), np.float64).reshape(-1, SHAPE[-1])
    # Rounding each element leaves a third of this. A rounding that one part skips leaves more.
    assert np.median(abs(dx.sum(0)) / np.linalg.norm(dx, axis=0)) < 2**-8
