"""Where we can expect no gain over XLA's own convolution, and so leave a pass to it."""

import numpy as np

from .._runtime.custom_call import VECTOR_BYTES
from .._runtime.library import compute_capability
from .._runtime.options import Options
from . import kernels
from .call import Call
from .problem import Pass, Problem
from .rewrites import Rewrite
from .rewrites.cost import FEW_TAPS

_LEAST_HOOKED_BYTES = 8 << 20  # Smaller layers stay with us, to run in a CUDA graph.
_AMPERE = 80


def _has_ragged_channels(problem: Problem, dtype: np.dtype) -> bool:
    channels = (problem.in_channels, problem.out_channels)
    return any(count * dtype.itemsize % VECTOR_BYTES for count in channels)


def _needs_fewer_transposes_in_xla(problem: Problem, dtype: np.dtype) -> bool:
    """For 16 bits in 1-D and 2-D, XLA goes channels-last as well, and spares only the kernel's
    transposes. There we gain more than that if it has to pad the channels."""
    pads = problem.rank < 3 and dtype.itemsize == 2 and _has_ragged_channels(problem, dtype)
    return problem.transposes and problem.is_matrix_product and not pads


def _hides_a_bias(call: Call, problem: Problem, dtype: np.dtype) -> bool:
    return (
        problem.hooked
        and call.pass_ is Pass.FPROP
        and call.dtype == dtype
        and problem.elements("y") * dtype.itemsize >= _LEAST_HOOKED_BYTES
        and problem.rank <= 2
        and problem.groups == 1
        and all(axis.low == axis.high for axis in problem.axes)
        and problem.uses_tensor_cores(dtype)
    )


def _xla_runs_groups_badly(pass_: Pass, problem: Problem) -> bool:
    """It misses cuDNN's engines for the weight gradients of single examples. In 3-D it goes
    channels-first, and with a long window it takes the slower of two passes."""
    if pass_ is Pass.WGRAD and problem.members > 1 and problem.has_plain_groups:
        return True
    if problem.rank == 3:
        return problem.has_plain_groups and problem.taps <= FEW_TAPS
    return max(problem.along("window")) > FEW_TAPS


def why_no_gain(call: Call, rewrite: Rewrite, dtype: np.dtype) -> str:
    """Empty if we may gain, or if an option shows that the user wants the handler."""
    pass_, problem = call.pass_, rewrite.outer
    if call.options.for_program != Options().for_program:
        return ""
    if (compute_capability() or _AMPERE) < _AMPERE and not problem.is_depthwise:
        return "before compute capability 8.0, only depthwise layers can be expected to gain"
    if _needs_fewer_transposes_in_xla(problem, dtype):
        return "XLA runs a lone channels-first layer of one tap with fewer transposes than we would"
    if str(rewrite) or kernels.portable_offers(pass_, problem, dtype):
        return ""
    if _hides_a_bias(call, problem, dtype):
        return "XLA has a good kernel, and can fuse a bias that a drop-in cannot see"
    if pass_ is Pass.WGRAD and max(problem.along("dilation")) > 1:
        return ""  # XLA misses cuDNN's engines for it.
    if not problem.uses_tensor_cores(dtype):
        return "without tensor cores, cuDNN is faster in the layouts and ways that XLA uses"
    if pass_ is Pass.DGRAD and problem.groups == 1 and max(problem.along("stride")) > 1:
        return ""  # For a transposed layer, XLA would multiply stuffed zeros.
    if _has_ragged_channels(problem, dtype):
        return "cuDNN takes such channels badly, and neither a kernel nor a rewrite of ours helps"
    if problem.groups > 1 and not _xla_runs_groups_badly(pass_, problem):
        return "neither a kernel nor a rewrite of ours helps with such groups"
    return ""
