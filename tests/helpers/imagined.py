"""GPUs that need not be there, for JAX's CUDA plugin to compile for."""

import contextlib
import importlib.util
from unittest import mock

import pytest
from jax.experimental import topologies

from jax_cudnn_conv._conv import plan
from jax_cudnn_conv._runtime import target

# By compute capability: multiprocessors, threads for each, and KiB of shared memory for a block.
GPUS = {
    75: (40, 1024, 64),  # T4
    80: (108, 2048, 163),  # A100
    89: (142, 1536, 99),  # L40S
    90: (132, 2048, 227),  # H100
    100: (148, 2048, 227),  # B200
    120: (170, 1536, 99),  # RTX 5090
}

needs_the_plugin = pytest.mark.skipif(
    not importlib.util.find_spec("jax_plugins"), reason="needs JAX's CUDA plugin"
)


@contextlib.contextmanager
def planned_for(capability):
    """Lowers convolutions as on a machine with that GPU, or with none."""
    gpu = target.Target(capability, GPUS[capability][0]) if capability else target.PORTABLE
    with (
        mock.patch.object(plan, "local_target", return_value=gpu),
        mock.patch.object(target, "_why_no_compiler", return_value=""),
    ):
        yield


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
