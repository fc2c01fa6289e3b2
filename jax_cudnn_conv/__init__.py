"""Fast convolutions for JAX on NVIDIA GPUs.

The Flax layers are in `jax_cudnn_conv.linen` and `jax_cudnn_conv.nnx`.
"""

from ._accelerate import accelerate
from ._accelerate.installing import disabled, install, uninstall
from ._api.compare import compare
from ._api.drop_ins import conv_general_dilated, conv_transpose
from ._api.explain import explain
from ._api.functions import (
    cudnn_conv1d,
    cudnn_conv2d,
    cudnn_conv3d,
    cudnn_conv_transpose1d,
    cudnn_conv_transpose2d,
    cudnn_conv_transpose3d,
)
from ._api.norms import batch_norm, group_norm
from ._api.remat import convs_saveable
from ._launcher import join_the_launch as _join_the_launch
from ._passes import hook as _hook
from ._runtime.library import export_checks
from ._runtime.options import options, set_options
from ._version import __version__ as __version__

_hook.install()
_join_the_launch()

__all__ = [
    "accelerate",
    "batch_norm",
    "compare",
    "conv_general_dilated",
    "conv_transpose",
    "convs_saveable",
    "cudnn_conv1d",
    "cudnn_conv2d",
    "cudnn_conv3d",
    "cudnn_conv_transpose1d",
    "cudnn_conv_transpose2d",
    "cudnn_conv_transpose3d",
    "disabled",
    "explain",
    "export_checks",
    "group_norm",
    "install",
    "options",
    "set_options",
    "uninstall",
]
