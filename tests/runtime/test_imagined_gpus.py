"""Compiles a model for GPUs that need not be there: with JAX's CUDA plugin, and with NVRTC."""

import importlib.util
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from flax import linen
from jax.experimental import topologies

import jax_cudnn_conv as jcc
from jax_cudnn_conv import _native
from jax_cudnn_conv._conv.attributes import TARGET

from ..helpers.processes import in_a_new_process
from ..helpers.recipes import check_compiles
from ..helpers.support import load_nvrtc

# By compute capability: multiprocessors, threads for each, and KiB of shared memory for a block.
GPUS = {
    75: (40, 1024, 64),  # T4
    80: (108, 2048, 163),  # A100
    89: (142, 1536, 99),  # L40S
    90: (132, 2048, 227),  # H100
    100: (148, 2048, 227),  # B200
    120: (170, 1536, 99),  # RTX 5090
}
FAMILIES = {75: [], 90: ["hopper", "narrow"]}


class Model(linen.Module):
    @linen.compact
    def __call__(self, x):
        def conv(x, channels, groups=1):
            return linen.Conv(channels, (3, 3), feature_group_count=groups, dtype=x.dtype)(x)

        x = linen.max_pool(jax.nn.silu(conv(x, 64)), (2, 2), (2, 2))
        x = jax.nn.relu(linen.BatchNorm(False, dtype=x.dtype)(conv(x, 64)))
        x = conv(conv(x, 64, groups=64), 64, groups=4)
        return linen.ConvTranspose(3, (4, 4), (2, 2), dtype=x.dtype)(x)


def imagined_gpu(capability):
    cores, threads, kib = GPUS[capability]
    config = f"""
        platform_name: "CUDA"  dnn_version_info {{ major: 9 minor: 19 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {capability // 10} minor: {capability % 10} }}
          core_count: {cores}  threads_per_core_limit: {threads}  fpus_per_core: 64
          shared_memory_per_block_optin: {kib << 10}  shared_memory_per_core: {kib << 10}
          shared_memory_per_block: 49152  threads_per_block_limit: 1024  threads_per_warp: 32
          registers_per_core_limit: 65536  registers_per_block_limit: 65536
          block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
          memory_bandwidth: {10**12}  l2_cache_size: {1 << 22}  clock_rate_ghz: 1.5
          device_memory_size: {1 << 34}
        }}"""
    return topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x1").devices[
        0
    ]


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
        (recipe["family"], recipe["main"], attributes.get("tally")): recipe
        for target, attributes in (call.args for call in check.call_args_list)
        if target == TARGET
        for recipe in _native.wanted_recipes(attributes, capability, GPUS[capability][2] << 10)
    }
    for (family, *_), recipe in kernels.items():
        check_compiles(recipe, f"{capability}{'a' * (family == 'hopper')}")
    return text.count(f'custom_call_target="{TARGET}"'), sorted({key[0] for key in kernels})


@pytest.mark.plugin
@pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs JAX's CUDA plugin")
@pytest.mark.parametrize("capability", GPUS)
def test_a_training_step_compiles(capability):
    calls, families = in_a_new_process(
        compile_a_training_step, capability, JAX_PLATFORMS="cpu"
    ).result
    assert calls == 14
    assert families == ["depthwise", "direct", *FAMILIES.get(capability, ["narrow"])]
