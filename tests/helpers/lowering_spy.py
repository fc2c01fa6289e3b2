"""Runs a script, and prints what XLA and our handler would get of each program on CUDA."""

import runpy
import sys
from pathlib import Path

from jax._src.interpreters import mlir

from .support import load_nvrtc

_lower = mlir.lower_jaxpr_to_module


def _lower_for_cuda_too(*args, **kwargs):
    text = str(_lower(*args, **kwargs | {"platforms": ("cuda",)}).module)
    print("convolutions:", text.count("stablehlo.convolution"), text.count("@jax_cudnn_conv("))
    return _lower(*args, **kwargs)


if __name__ == "__main__":
    load_nvrtc()
    mlir.lower_jaxpr_to_module = _lower_for_cuda_too
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
