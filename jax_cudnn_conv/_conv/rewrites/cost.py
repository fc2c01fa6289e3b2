"""A rough model of a pass's time on a GPU, in microseconds. It only ranks rewrites.

The constants are fitted to about 500 rewritten passes on an H200 with cuDNN 9.19.
"""

import numpy as np

from ..._runtime.custom_call import VECTOR_BYTES
from .. import kernels
from ..problem import ROLES, Pass, Problem, round_up
from .blocking import MAX_STRIDE
from .outline import Figure, Outline, outline_of
from .rewrite import Rewrite, swapped

FEW_TAPS = 32  # The most that cuDNN's newest engines take well.
# What it costs to start an engine, another kernel, a member of a stack, and a lone group.
_ENGINE_US, _KERNEL_US, _MEMBER_US, _GROUP_US = 7.0, 2.0, 4.0, 10.0
_BYTES_PER_US, _PRODUCTS_PER_US_WITHOUT_TENSOR_CORES = 4.6e6, 1e7
# XLA's copies of 16-bit tensors are limited by their index arithmetic.
_COPIED_ELEMENTS_PER_US, _COPIED_BYTES_PER_US = 7.5e5, 1.9e6
_MATRIX_PRODUCT = 0.75  # The time of a step if there is a single tap, against any other.
_WIDENED = 1.1  # The time of our dense weight gradient, against cuDNN's.
# XLA joins a copy to the caller's transpose, and then no longer reads or writes whole lines.
_ASKEW = 2.0
_MULTIPROCESSORS, _TILE = 132, 128  # A tile has so many positions, and up to so many channels.


def _copy(elements: Figure, dtype: np.dtype) -> Figure:
    rate = min(_COPIED_ELEMENTS_PER_US, _COPIED_BYTES_PER_US / dtype.itemsize)
    return _KERNEL_US + elements / rate


def _with_memory(arithmetic: Figure, o: Outline, dtype: np.dtype) -> Figure:
    """The two overlap, but not perfectly."""
    memory = sum(map(o.elements, ROLES)) * dtype.itemsize / _BYTES_PER_US
    return _ENGINE_US + (arithmetic**1.7 + memory**1.7) ** (1 / 1.7)


def _dense_step(pass_: Pass, inputs: Figure, outputs: Figure, width: int) -> Figure:
    """cuDNN's tiles span 64 channels or more, however few there are. It loads slowly from positions
    that do not start a 32-byte sector, and has special engines for less than a vector."""
    if pass_ is Pass.DGRAD:
        inputs, outputs = outputs, inputs
    row = inputs * width
    if pass_ is Pass.WGRAD:
        tile = round_up(inputs, 64) * round_up(outputs, 64) * (width / 2) ** 2.2
        step = tile / np.where(np.maximum(inputs, outputs) <= 64, 2.7e8, 3.5e8)
        step = step * np.where(row % 32 + outputs * width % 32, 1.3, 1)
        return step * np.where(row < VECTOR_BYTES, 0.16, 1)
    loaded = round_up(row, 64) + np.where(row % 32, 85, 0)
    step = loaded * np.maximum(round_up(outputs, 64) / 128, 0.77) / 6.3e6
    return step * np.where(row < VECTOR_BYTES, 0.44, 1)


def _slowdown(pass_: Pass, o: Outline) -> Figure:
    """For geometry that cuDNN's newest engines do not take, or take badly."""
    factor: Figure = 1.0
    if pass_ is Pass.DGRAD:
        is_plain = (o.groups == 1) & (o.longest_dilation == 1)
        factor = np.where(is_plain & (o.phases > 1), 1.6, o.phases)
    is_awkward = (o.taps > FEW_TAPS) | (o.longest_stride > MAX_STRIDE)
    factor = factor * np.where(is_awkward, 2.5 if pass_ is Pass.WGRAD else 1.8, 1)
    # With very long windows, cuDNN often has no tensor-core engine at all for these.
    lacks_engines = (o.longest_window > 64) & ((pass_ is Pass.FPROP) == (o.groups > 1))
    factor = factor * np.where(lacks_engines, 3, 1)
    return np.where((o.taps == 1) & (o.phases == 1), _MATRIX_PRODUCT, factor)


def _idling(pass_: Pass, o: Outline) -> Figure:
    """One multiprocessor takes a tile's whole sum, so few tiles leave most of them idle. Only a
    weight gradient splits its sums."""
    if pass_ is Pass.WGRAD:
        return 1.0
    positions, channels = (
        (o.y_positions, o.outputs) if pass_ is Pass.FPROP else (o.x_positions, o.inputs)
    )
    tiles = o.groups * (positions / _TILE) * np.ceil(channels / _TILE)
    return np.hypot(1, _MULTIPROCESSORS / tiles)


def _cudnn(pass_: Pass, rank: int, o: Outline, dtype: np.dtype) -> Figure:
    inputs, outputs, width = o.inputs, o.outputs, dtype.itemsize
    sides = ((o.elements("x"), inputs), (o.elements("y"), outputs))
    padding = sum(
        (c * width % VECTOR_BYTES > 0) * 2 * _copy(n / c * round_up(c, 8), dtype) for n, c in sides
    )
    # For a plain matrix product, cuDNN has engines that take any number of channels as they are.
    padding = padding * ((o.taps > 1) | (o.phases > 1) | (o.groups > 1))
    extra = padding + 2 * _KERNEL_US * (pass_ is Pass.WGRAD)
    step = _dense_step(pass_, inputs, outputs, width)
    if o.groups > 1:
        # cuDNN reads groups where they lie if some tile of its channels holds whole ones. A fold
        # that evens the channels out by a strided input gradient gains nothing: those engines do
        # not take one, and in 3-D what is left can be a hundred times slower.
        least = 64 if pass_ is Pass.WGRAD and width > 2 else 4
        is_fold = o.swaps | np.logical_not(o.keeps_window)
        is_uneven = (inputs != outputs) | (is_fold & (pass_ is Pass.DGRAD) & (o.phases > 1))
        in_place = np.logical_not(is_uneven) & (inputs >= least) & (128 % inputs == 0)
        if rank == 3:  # For all others it may have nothing with tensor cores.
            in_place = in_place & (o.taps <= FEW_TAPS)
            step = np.maximum(step, inputs * outputs / _PRODUCTS_PER_US_WITHOUT_TENSOR_CORES)
        tile = np.maximum(inputs, 128 // width)
        tiled = _dense_step(pass_, tile, tile, width) * inputs / tile
        step = np.where(
            in_place, tiled * np.where(inputs * width < VECTOR_BYTES, 1.5, 1), 1.5 * step
        )
        # Older engines gather each group's channels first, or launch a kernel for each group.
        launches_each = (padding == 0) & (is_uneven | (inputs > 128))
        apart = sum(_copy(n, dtype) for n, _ in sides) + launches_each * _GROUP_US * o.groups
        extra = extra + np.where(in_place, 0, apart)
    return extra + _with_memory(o.steps * step * _slowdown(pass_, o) * _idling(pass_, o), o, dtype)


def copies(outer: Problem, o: Outline, dtype: np.dtype) -> Figure:
    """XLA's, around the call. cuDNN's layout takes a copy of the kernel anyway."""
    activations = sum(o.copies[role] * _copy(o.moved(outer, role), dtype) for role in ("x", "y"))
    total = _copy(o.moved(outer, "w"), dtype) + activations * (_ASKEW if outer.transposes else 1)
    if o.stack == 1 and outer.members > 1:  # Those of `vmap`, which a stack cancels.
        total += _copy(outer.elements("x"), dtype) + _copy(outer.elements("y"), dtype)
    return total


def estimate(pass_: Pass, outer: Problem, o: Outline, dtype: np.dtype, rate: Figure) -> Figure:
    """The faster of cuDNN and a kernel of ours with that `rate`, in products for a microsecond."""
    total = _cudnn(Pass(swapped(pass_.result, o.swaps)), outer.rank, o, dtype)
    if np.any(rate):
        total = np.minimum(total, _with_memory(o.steps * o.inputs * o.outputs / rate, o, dtype))
    if pass_ is Pass.WGRAD and dtype.itemsize == 2:
        total = total * np.where(o.adds_up, _WIDENED, 1)
    if o.stack > 1:
        total = o.stack * (total - _ENGINE_US + _MEMBER_US)
    return total + copies(outer, o, dtype)


def time(pass_: Pass, rewrite: Rewrite, dtype: np.dtype) -> float:
    """A rewrite must pay on any GPU, not on some."""
    offers = kernels.portable_offers(rewrite.inner_pass(pass_), rewrite.inner, dtype)
    rate = max((offer.products_per_microsecond for offer in offers), default=0)
    return float(estimate(pass_, rewrite.outer, outline_of(rewrite), dtype, rate))
