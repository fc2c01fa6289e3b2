"""The GPU that a program is planned for. Every plan runs on every supported GPU, if more slowly."""

import functools
import warnings
from typing import NamedTuple

import jax

from .library import compute_capability, native


class Target(NamedTuple):
    capability: int  # 90 for an H100.
    multiprocessors: int
    is_portable: bool = False  # Whether the real GPU is unknown, so that any may need scratch.

    @property
    def obstacle(self) -> str:
        """Why the handler cannot run here, if so."""
        return "" if self.is_portable else _why_no_compiler(self.capability)


# For a program that is lowered without a GPU, as for export.
PORTABLE = Target(90, 132, is_portable=True)


@functools.cache
def _why_no_compiler(capability: int) -> str:
    if (failure := native().why_no_compiler(capability)) is None:
        return ""
    reason = f"our kernels need NVRTC, which failed to load ({failure})"
    warnings.warn(f"jax_cudnn_conv: XLA runs everything, because {reason}.", stacklevel=1)
    return reason


def local_target() -> Target:
    device = jax.local_devices()[0]  # The default one may differ between a lowering and `explain`.
    capability = compute_capability(device)
    return PORTABLE if capability is None else Target(capability, device.core_count)
