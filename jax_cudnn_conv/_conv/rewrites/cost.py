"""A rough model of a pass's time on a GPU, in microseconds. It only ranks rewrites.

The constants are fitted to about 500 rewritten passes on an H200 with cuDNN 9.19. A "step" is one
tap at one position of y, in one group.
"""

import math

import numpy as np

from ..._runtime.custom_call import VECTOR_BYTES
from .. import kernels
from ..problem import ROLES, Pass, Problem, round_up
from .blocking import MAX_STRIDE
from .rewrite import Rewrite

# What it costs to start an engine, another kernel, a member of a stack, and a lone group.
_ENGINE_US, _KERNEL_US, _MEMBER_US, _GROUP_US = 7.0, 2.0, 4.0, 10.0
_BYTES_PER_US = 4.6e6
# XLA's copies of 16-bit tensors are limited by their index arithmetic.
_COPIED_ELEMENTS_PER_US, _COPIED_BYTES_PER_US = 7.5e5, 1.9e6
_MATRIX_PRODUCT = 0.75  # The time of a step if there is a single tap, against any other.
_WIDENED = 1.1  # The time of our dense weight gradient, against cuDNN's.


def _steps(problem: Problem) -> int:
    return problem.batch * problem.groups * math.prod(problem.along("out")) * problem.taps


def _copy(elements: float, dtype: np.dtype) -> float:
    rate = min(_COPIED_ELEMENTS_PER_US, _COPIED_BYTES_PER_US / dtype.itemsize)
    return _KERNEL_US + elements / rate


def _with_memory(arithmetic: float, problem: Problem, dtype: np.dtype) -> float:
    """The two overlap, but not perfectly."""
    memory = sum(map(problem.elements, ROLES)) * dtype.itemsize / _BYTES_PER_US
    return _ENGINE_US + (arithmetic**1.7 + memory**1.7) ** (1 / 1.7)


def _dense_step(pass_: Pass, inputs: int, outputs: int, width: int) -> float:
    """cuDNN's tiles span 64 channels or more, however few there are. It loads slowly from positions
    that do not start a 32-byte sector, and has special engines for less than a vector."""
    if pass_ is Pass.DGRAD:
        inputs, outputs = outputs, inputs
    row = inputs * width
    if pass_ is Pass.WGRAD:
        tile = round_up(inputs, 64) * round_up(outputs, 64) * (width / 2) ** 2.2
        step = tile / (2.7e8 if max(inputs, outputs) <= 64 else 3.5e8)
        step *= 1.3 if row % 32 or outputs * width % 32 else 1
        return step * (0.16 if row < VECTOR_BYTES else 1)
    loaded = round_up(row, 64) + (85 if row % 32 else 0)
    step = loaded * max(round_up(outputs, 64) / 128, 0.77) / 6.3e6
    return step * (0.44 if row < VECTOR_BYTES else 1)


def _slowdown(pass_: Pass, problem: Problem) -> float:
    """For geometry that cuDNN's newest engines do not take, or take badly."""
    strides, factor = problem.along("stride"), 1.0
    if problem.taps == 1 and max(strides) == 1:
        return _MATRIX_PRODUCT
    if pass_ is Pass.DGRAD and max(strides) > 1:
        plain = problem.groups == 1 and max(problem.along("dilation")) == 1
        factor = 1.6 if plain else math.prod(strides)
    if problem.taps > 32 or max(strides) > MAX_STRIDE:
        factor *= 2.5 if pass_ is Pass.WGRAD else 1.8
    # With very long windows, cuDNN often has no tensor-core engine at all for these.
    if max(problem.along("window")) > 64 and (pass_ is Pass.FPROP) == (problem.groups > 1):
        factor *= 3
    return factor


def _in_place_tile(pass_: Pass, problem: Problem, width: int) -> int | None:
    """How many channels cuDNN takes at once if it can read the groups where they lie."""
    channels = problem.in_channels
    if channels != problem.out_channels or channels not in (4, 8, 16, 32, 64, 128):
        return None
    if width == 2:
        return max(channels, 64)
    return max(channels, 32) if pass_ is not Pass.WGRAD or channels >= 64 else None


def _cudnn(pass_: Pass, problem: Problem, dtype: np.dtype) -> float:
    inputs, outputs, width = problem.in_channels, problem.out_channels, dtype.itemsize
    sides = ((problem.elements("x"), inputs), (problem.elements("y"), outputs))
    ragged = [n / c * round_up(c, 8) for n, c in sides if c * width % VECTOR_BYTES]
    extra = sum(2 * _copy(n, dtype) for n in ragged) + 2 * _KERNEL_US * (pass_ is Pass.WGRAD)
    if problem.groups == 1:
        step = _dense_step(pass_, inputs, outputs, width)
    elif tile := _in_place_tile(pass_, problem, width):
        step = _dense_step(pass_, tile, tile, width) * inputs / tile
        step *= 1.5 if inputs * width < VECTOR_BYTES else 1
    else:
        # Older engines gather each group's channels first, or launch a kernel for each group.
        step = 1.5 * _dense_step(pass_, inputs, outputs, width)
        extra += sum(_copy(n, dtype) for n, _ in sides)
        if not ragged and (inputs != outputs or inputs > 128):
            extra += _GROUP_US * problem.groups
    return extra + _with_memory(_steps(problem) * step * _slowdown(pass_, problem), problem, dtype)


def _engine(pass_: Pass, problem: Problem, dtype: np.dtype) -> float:
    """The faster of cuDNN and our own kernels. A rewrite must pay on any GPU, not on some."""
    products = _steps(problem) * problem.in_channels * problem.out_channels
    ours = [
        _with_memory(products / offer.products_per_microsecond, problem, dtype)
        for offer in kernels.portable_offers(pass_, problem, dtype)
    ]
    return min([_cudnn(pass_, problem, dtype), *ours])


def most_work(problem: Problem, dtype: np.dtype, microseconds: float) -> float:
    """By how much a rewrite can multiply the products, and still take no longer than that."""
    least = min(_dense_step(pass_, 128, 128, dtype.itemsize) for pass_ in Pass) / 128**2
    products = _steps(problem) * problem.in_channels * problem.out_channels
    return (microseconds - _ENGINE_US) / (_MATRIX_PRODUCT * least * products)


def time(pass_: Pass, rewrite: Rewrite, dtype: np.dtype) -> float:
    total = _engine(rewrite.inner_pass(pass_), rewrite.inner, dtype)
    if rewrite.dtypes(pass_, dtype)[1] != dtype:
        total *= _WIDENED
    if rewrite.stack > 1:
        total = rewrite.stack * (total - _ENGINE_US + _MEMBER_US)
    return total + copies(rewrite, dtype)


def copies(rewrite: Rewrite, dtype: np.dtype) -> float:
    """XLA's, around the call. cuDNN's layout takes a copy of the kernel anyway."""
    moved = [rewrite.moved(role) for role in ROLES if rewrite.copies(role) or role == "w"]
    if rewrite.stack == 1 and rewrite.outer.members > 1:  # Those of `vmap`, which a stack cancels.
        moved += [rewrite.outer.elements(role) for role in ROLES if role != "w"]
    return sum(_copy(elements, dtype) for elements in moved)
