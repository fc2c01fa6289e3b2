"""Which passes our own kernels can run. `Covers`, in each family's folder in ffi/, agrees."""

import numpy as np

from ._problem import Pass, Problem

_NARROW_WIDTHS = (16, 32)
_NARROW_WEIGHTS_PER_CHANNEL = 400  # As many as fit in a warp's registers.


def is_depthwise(problem: Problem, dtype: np.dtype) -> bool:
    """Each group has one channel on one side."""
    narrow = problem.in_channels == 1 or (problem.out_channels == 1 and problem.groups > 1)
    return narrow and dtype != np.float64


def is_narrow(pass_: Pass, problem: Problem, dtype: np.dtype) -> bool:
    widths = (problem.in_channels, problem.out_channels)
    return (
        all(width in _NARROW_WIDTHS for width in widths)
        and dtype.itemsize == 2
        and problem.rank <= 2
        and problem.taps * max(widths) <= _NARROW_WEIGHTS_PER_CHANNEL
        and (pass_ is not Pass.DGRAD or max(problem.along("stride")) == 1)
    )


def least_workspace(pass_: Pass, problem: Problem, dtype: np.dtype) -> int | None:
    """The bytes that they need for partial sums in float32, or None if they cannot run the pass."""
    rows = 16 if is_depthwise(problem, dtype) else 1 if is_narrow(pass_, problem, dtype) else None
    return rows and max(4 * rows * problem.elements("w"), 1 << 10)
