"""Compiles a model for GPUs that need not be there: with JAX's CUDA plugin, and with NVRTC."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from flax import linen

import jax_cudnn_conv as jcc
from jax_cudnn_conv import _native
from jax_cudnn_conv._conv.attributes import TARGET
from jax_cudnn_conv._native import hooks

from ..helpers.imagined import GPUS, imagined_gpu, needs_the_plugin
from ..helpers.processes import in_a_new_process
from ..helpers.recipes import check_compiles
from ..helpers.support import load_nvrtc

FAMILIES = {75: [], 90: ["hopper", "narrow", "thin"]}


class Model(linen.Module):
    @linen.compact
    def __call__(self, x):
        def conv(x, channels, groups=1):
            return linen.Conv(channels, (3, 3), feature_group_count=groups, dtype=x.dtype)(x)

        x = linen.max_pool(jax.nn.silu(conv(x, 64)), (2, 2), (2, 2))
        x = jax.nn.relu(linen.BatchNorm(False, dtype=x.dtype)(conv(x, 64)))
        x = conv(conv(x, 64, groups=64), 64, groups=4)
        return linen.ConvTranspose(3, (4, 4), (2, 2), dtype=x.dtype)(x)


def compile_a_training_step(capability):
    """Returns how many of our calls the program has, and the families that compiled."""
    load_nvrtc()
    x = jax.ShapeDtypeStruct((4, 32, 32, 3), jnp.bfloat16)
    variables = jax.eval_shape(Model().init, jax.random.key(0), x)

    @jax.grad
    @jcc.accelerate
    def step(variables, x):
        return Model().apply(variables, x, mutable="batch_stats")[0].astype(jnp.float32).var()

    place = jax.sharding.SingleDeviceSharding(imagined_gpu(capability))
    with mock.patch.object(_native, "check_call", wraps=_native.check_call) as check:
        text = jax.jit(step, in_shardings=place).lower(variables, x).compile().as_text()
    kernels = {
        (recipe["family"], recipe["main"], attributes.get("region")): recipe
        for target, attributes in (call.args for call in check.call_args_list)
        if target == TARGET
        for recipe in hooks.wanted_recipes(attributes, capability, GPUS[capability][2] << 10)
    }
    for (family, *_), recipe in kernels.items():
        check_compiles(recipe, f"{capability}a" if family == "hopper" else str(capability))
    return text.count(f'custom_call_target="{TARGET}"'), sorted({key[0] for key in kernels})


@pytest.mark.plugin
@needs_the_plugin
@pytest.mark.parametrize("capability", GPUS)
def test_a_training_step_compiles(capability):
    calls, families = in_a_new_process(
        compile_a_training_step, capability, JAX_PLATFORMS="cpu"
    ).result
    assert calls == 14
    assert families == ["depthwise", "direct", *FAMILIES.get(capability, ["narrow", "thin"])]
