"""One rough estimate, in microseconds on an H200, for each way to run a pass: the handler on the
layer as it is or on a rewrite of it, and XLA. They only rank those ways, on any GPU."""

import math
from typing import NamedTuple

import numpy as np

from .._runtime.custom_call import VECTOR_BYTES
from .call import Call
from .kernels import Engines
from .problem import ROLES, Pass, Problem
from .rewrites import Rewrite

_LAUNCH, _CUDNN_START = 2.0, 7.0
_OVERLAP = 3.0  # What a stack's member hides of its start behind the others.
# XLA's copies of 16-bit tensors are limited by their index arithmetic.
_COPIED_ELEMENTS_PER_US, _COPIED_BYTES_PER_US = 7.5e5, 1.9e6
_FEW_TAPS = 32  # The most that cuDNN's newest engines take well.
_AMPERE = 80


class Estimate(NamedTuple):
    microseconds: float
    reason: str  # For XLA: why it may be the faster.


def _copy(elements: int, dtype: np.dtype) -> float:
    rate = min(_COPIED_ELEMENTS_PER_US, _COPIED_BYTES_PER_US / dtype.itemsize)
    return _LAUNCH + elements / rate if elements else 0.0


def _transposes(problem: Problem, dtype: np.dtype) -> float:
    """The time to go to channels-last and back, for a lone channels-first layer."""
    if not problem.transposes:
        return 0.0
    return sum(_copy(problem.elements(role), dtype) for role in ROLES)


def copies(rewrite: Rewrite, dtype: np.dtype) -> float:
    """The time of the copies that XLA makes for the rewrite."""
    # XLA joins such a copy to the caller's transpose, and then no longer moves whole lines.
    askew = 2 if rewrite.outer.transposes else 1
    return askew * sum(_copy(rewrite.copied(role), dtype) for role in ROLES)


def of_handler(pass_: Pass, rewrite: Rewrite, dtype: np.dtype, engines: Engines) -> float:
    outer, inner = rewrite.outer, rewrite.inner
    cudnn, kernels, _ = engines.estimates(pass_, inner, dtype)
    ours = [kernel.microseconds for kernel in kernels]
    time = min([*ours, math.inf if engines.engine == "kernel" and ours else cudnn])
    if ours and cudnn and engines.engine != "kernel":
        # Both estimates are uncertain, so the tuner's choice should beat either.
        time = 1 / math.hypot(1 / ours[0], 1 / cudnn)
    if rewrite.stack > 1:
        time = rewrite.stack * max(time - (0 if ours else _OVERLAP), _LAUNCH + 1)
    elif outer.members > 1:  # `vmap` moves its axis inward, which a stack cancels.
        time += _copy(outer.elements("x"), dtype) + _copy(outer.elements("y"), dtype)
    return time + copies(rewrite, dtype) + _transposes(outer, dtype)


def _has_ragged_channels(problem: Problem, dtype: np.dtype) -> bool:
    channels = (problem.in_channels, problem.out_channels)
    return any(count * dtype.itemsize % VECTOR_BYTES for count in channels)


def _xla_runs_groups_badly(pass_: Pass, problem: Problem) -> bool:
    """It misses cuDNN's engines for the weight gradients of single examples. In 3-D it goes
    channels-first, and with a long window it takes the slower of two passes."""
    if pass_ is Pass.WGRAD and problem.members > 1 and problem.has_plain_groups:
        return True
    if problem.rank == 3:
        return problem.has_plain_groups and problem.taps <= _FEW_TAPS
    return max(problem.along("window")) > _FEW_TAPS


def _against_cudnn(pass_: Pass, problem: Problem, dtype: np.dtype) -> tuple[float, str]:
    """XLA calls cuDNN too. This is its time as a multiple of our call's, and why it is less."""
    worse, better = 2.0, 0.85
    if pass_ is Pass.WGRAD and max(problem.along("dilation")) > 1:
        return worse, ""  # XLA misses cuDNN's engines for it.
    if not problem.uses_tensor_cores(dtype):
        return better, "without tensor cores, cuDNN is faster in the layouts and ways that XLA uses"
    if pass_ is Pass.DGRAD and problem.groups == 1 and max(problem.along("stride")) > 1:
        return worse, ""  # For a transposed layer, XLA would multiply stuffed zeros.
    if _has_ragged_channels(problem, dtype):
        return better, "cuDNN takes such channels badly, and no kernel or rewrite of ours helps"
    if problem.groups == 1:
        return 1.0, ""
    if _xla_runs_groups_badly(pass_, problem):
        return worse, ""
    return better, "no kernel or rewrite of ours helps with such groups"


def of_xla(call: Call, problem: Problem, dtype: np.dtype, engines: Engines) -> Estimate:
    if engines.target.capability < _AMPERE and not problem.is_depthwise:
        return Estimate(0, "before compute capability 8.0, only depthwise layers gain")
    factor, reason = _against_cudnn(call.pass_, problem, dtype)
    time = engines.estimates(call.pass_, problem, dtype).cudnn_microseconds
    time += (factor - 1) * max(time - _CUDNN_START, 0)
    if problem.members > 1:
        time += _copy(problem.elements("x"), dtype) + _copy(problem.elements("y"), dtype)
    # XLA runs one tap as a GEMM in any layout, which starts sooner too, unless it pads channels.
    pads = problem.rank < 3 and dtype.itemsize == 2 and _has_ragged_channels(problem, dtype)
    if problem.transposes and problem.taps == problem.groups == 1 and not pads:
        reason = "XLA runs a lone channels-first layer of one tap with fewer transposes than we do"
        return Estimate(time - 2 * _LAUNCH, reason)
    # XLA keeps 3-D layers channels-first. It is only for tensor cores that cuDNN transposes them.
    if problem.transposes and problem.rank == 3 and not problem.uses_tensor_cores(dtype):
        return Estimate(time, reason)
    return Estimate(time + _transposes(problem, dtype), reason or "it should be faster there")
