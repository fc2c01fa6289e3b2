"""Which rewrite a pass gets: the cheapest by the cost model, among those that are safe and lean."""

import functools
from collections.abc import Iterator

import numpy as np

from .. import _kernels
from .._problem import ROLES, Pass, Problem
from . import blocks, cost, groups
from .rewrite import VECTOR_BYTES, Rewrite
from .stack import Stack, can_stack, one_member

_LEAST_GAIN = 1.2  # The model is rough, and a layer as it is keeps its NaNs in place.
_LEAST_MICROSECONDS = 20  # Below this, another kernel costs what a rewrite could gain.
_SPARE_BYTES = 32 << 20  # As much as a workspace.
_MAX_MULTIPLIER = 4  # Up to here, the depthwise kernels are as good as it gets.
_MAX_WINDOW = 32  # Beyond it, whether cuDNN offers a tensor-core engine is unpredictable.
_PACKED_BYTES = 32  # cuDNN merges groups of fewer channels itself, with zero weights.


def _mixes_members(pass_: Pass, problem: Problem, dtype: np.dtype) -> bool:
    """Whether cuDNN could merge groups of two members, and so carry a NaN from one to the other."""
    if problem.members == 1 or pass_ is Pass.WGRAD or _kernels.is_depthwise(problem, dtype):
        return False
    widths = [count * dtype.itemsize for count in (problem.in_channels, problem.out_channels)]
    own_groups = problem.groups // problem.members
    return max(widths) < _PACKED_BYTES and any(own_groups * n % _PACKED_BYTES for n in widths)


def candidates(pass_: Pass, problem: Problem, dtype: np.dtype) -> Iterator[Rewrite]:
    """All but stacks, whether or not they pay."""
    vector = VECTOR_BYTES // dtype.itemsize
    padded = blocks.candidates(pass_, problem, (vector, 2 * vector))
    for rewrite in (*groups.candidates(problem), *padded):
        if not _mixes_members(pass_, rewrite.inner, dtype):
            yield rewrite


def _worth_trying(pass_: Pass, problem: Problem, dtype: np.dtype) -> Iterator[Rewrite]:
    multiplier = max(problem.in_channels, problem.out_channels)
    if not (_kernels.is_depthwise(problem, dtype) and multiplier <= _MAX_MULTIPLIER):
        yield from candidates(pass_, problem, dtype)
    if problem.members > 1:
        each = choose_rewrite(pass_, one_member(problem), dtype)
        if can_stack(each.inner, dtype):
            yield Stack(problem, each)


def _is_modest(rewrite: Rewrite, dtype: np.dtype) -> bool:
    """Whether it copies about the layer's own tensors at most, and brings no new long window."""
    copied = sum(rewrite.moved(role) for role in ROLES if rewrite.copies(role))
    lean = (copied - sum(map(rewrite.outer.elements, ROLES))) * dtype.itemsize <= _SPARE_BYTES
    return lean and (not rewrite.copies("w") or max(rewrite.inner.along("window")) <= _MAX_WINDOW)


@functools.lru_cache(4096)
def choose_rewrite(pass_: Pass, problem: Problem, dtype: np.dtype) -> Rewrite:
    """For a problem that is not empty and has no negative padding."""
    time = functools.partial(cost.time, pass_, dtype=dtype)
    plain, others = Rewrite(problem), _worth_trying(pass_, problem, dtype)
    # Without tensor cores, zeros cost as much as any weight.
    if not problem.uses_tensor_cores(dtype):
        return plain
    if _mixes_members(pass_, problem, dtype):
        return min(others, key=lambda r: (not _is_modest(r, dtype), time(r)), default=plain)
    if time(plain) < _LEAST_MICROSECONDS:
        return plain
    best = min((r for r in others if _is_modest(r, dtype)), key=time, default=plain)
    return best if _LEAST_GAIN * time(best) < time(plain) else plain
