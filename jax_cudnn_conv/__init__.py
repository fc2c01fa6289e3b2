"""Fast convolutions for JAX on NVIDIA GPUs.

The Flax layers are in `jax_cudnn_conv.linen` and `jax_cudnn_conv.nnx`.
"""

from ._accelerate import accelerate
from ._explain import explain
from ._functions import (
    cudnn_conv1d,
    cudnn_conv2d,
    cudnn_conv3d,
    cudnn_conv_transpose1d,
    cudnn_conv_transpose2d,
    cudnn_conv_transpose3d,
)
from ._lax_api import conv_general_dilated, conv_transpose
from ._options import options, set_options
from ._remat import convs_saveable

__version__ = "0.1.0"

__all__ = [
    "accelerate",
    "conv_general_dilated",
    "conv_transpose",
    "convs_saveable",
    "cudnn_conv1d",
    "cudnn_conv2d",
    "cudnn_conv3d",
    "cudnn_conv_transpose1d",
    "cudnn_conv_transpose2d",
    "cudnn_conv_transpose3d",
    "explain",
    "options",
    "set_options",
]
