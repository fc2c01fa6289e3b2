"""Which rewrite a pass gets: the one with the best estimate, among those that are safe and lean."""

import functools
from collections.abc import Iterator

import numpy as np

from .._runtime.custom_call import VECTOR_BYTES
from . import cost
from .kernels import Engines
from .problem import ROLES, Pass, Problem
from .rewrites import (
    PaddedChannels,
    Patches,
    Rewrite,
    SpaceToDepth,
    Stack,
    can_stack,
    has_patches,
    has_whole_strides,
    one_member,
)

_LEAST_GAIN = 1.2  # The estimates are rough, and a rewrite's copies take memory.
_LEAST_MICROSECONDS = 20  # Below this, another kernel costs what a rewrite could gain.
_SPARE_BYTES = 32 << 20  # As much as a workspace.
_PACKED_BYTES = 32  # cuDNN merges groups of fewer channels itself, with zero weights.


def cudnn_mixes_members(pass_: Pass, problem: Problem, dtype: np.dtype) -> bool:
    """Whether cuDNN could merge groups of two members of a `vmap`, and so carry a NaN from one to
    the other."""
    if problem.members == 1 or pass_ is Pass.WGRAD or not problem.uses_tensor_cores(dtype):
        return False
    channels, own = (problem.in_channels, problem.out_channels), problem.groups // problem.members
    is_narrow = min(channels) > 1 and max(channels) * dtype.itemsize < _PACKED_BYTES
    return is_narrow and any(own * count * dtype.itemsize % _PACKED_BYTES for count in channels)


def candidates(problem: Problem, dtype: np.dtype) -> Iterator[Rewrite]:
    """Every rewrite but stacks."""
    shapes = [Rewrite(problem), *([Patches(problem)] if has_patches(problem) else [])]
    yield from shapes[1:]
    stride_bytes = problem.axes[-1].stride * problem.in_channels * dtype.itemsize
    if has_whole_strides(problem) and stride_bytes % VECTOR_BYTES == 0:
        yield SpaceToDepth(problem)
    for first in shapes:
        padded = (PaddedChannels(first, n * VECTOR_BYTES // dtype.itemsize) for n in (1, 2))
        yield from {r.inner: r for r in padded if r.inner != first.inner}.values()


def _is_lean(rewrite: Rewrite, dtype: np.dtype) -> bool:
    """Whether it copies little more than the layer's own tensors."""
    own = sum(map(rewrite.outer.elements, ROLES))
    return sum(map(rewrite.copied, ROLES)) <= 1.25 * own + _SPARE_BYTES / dtype.itemsize


@functools.lru_cache(4096)
def choose_rewrite(
    pass_: Pass, problem: Problem, dtype: np.dtype, engines: Engines
) -> tuple[Rewrite, str]:
    """Returns the rewrite, and the reason for it. The problem is not empty and has no negative
    padding."""
    plain = Rewrite(problem)
    if not problem.uses_tensor_cores(dtype):
        return plain, "rewrites only serve to fill the tensor cores"

    def time(rewrite: Rewrite) -> float:
        return cost.of_handler(pass_, rewrite, dtype, engines)

    is_safe = engines.engine == "kernel" or not cudnn_mixes_members(pass_, problem, dtype)
    if is_safe and time(plain) < _LEAST_MICROSECONDS:
        return plain, "the layer is too small to gain from a rewrite"
    found = [
        r for r in candidates(problem, dtype) if not cudnn_mixes_members(pass_, r.inner, dtype)
    ]
    if problem.members > 1:
        each, _ = choose_rewrite(pass_, one_member(problem), dtype, engines)
        if can_stack(each.inner, dtype):
            found.append(Stack(problem, each))
    best = min(found, key=lambda r: (not _is_lean(r, dtype), time(r)), default=plain)
    if not is_safe:
        return best, "cuDNN could otherwise carry a NaN between the members of a vmap"
    if _is_lean(best, dtype) and _LEAST_GAIN * time(best) < time(plain):
        return best, f"it promises to be {time(plain) / time(best):.1f}x as fast"
    return plain, f"no rewrite promises to be {_LEAST_GAIN}x as fast"
