"""Rewrites: the same arithmetic in a shape that fills the tensor cores, chosen by rule."""

import functools
from collections.abc import Iterator

import numpy as np

from .. import _kernels
from .._problem import ROLES, Pass, Problem
from . import blocks, cost, groups
from .rewrite import VECTOR_BYTES, Rewrite
from .stack import Stack, can_stack, one_member

__all__ = ["Rewrite", "choose_rewrite"]

_LEAST_GAIN = 1.2  # The model is rough, and a layer as it is keeps its NaNs in place.
_LEAST_MICROSECONDS = 20  # Below this, another kernel costs what a rewrite could gain.
_SPARE_BYTES = 32 << 20  # As much as a workspace.
_MAX_MULTIPLIER = 4  # Up to here, the depthwise kernels are as good as it gets.


def candidates(pass_: Pass, problem: Problem, dtype: np.dtype) -> Iterator[Rewrite]:
    yield from groups.candidates(problem)
    vector = VECTOR_BYTES // dtype.itemsize
    yield from blocks.candidates(pass_, problem, (vector, 2 * vector))


def _is_lean(rewrite: Rewrite, dtype: np.dtype) -> bool:
    """Whether its copies are about as large as the layer's own tensors, at most."""
    copied = sum(rewrite.moved(role) for role in ROLES if rewrite.copies(role))
    return (copied - sum(map(rewrite.outer.elements, ROLES))) * dtype.itemsize <= _SPARE_BYTES


def _worth_trying(pass_: Pass, problem: Problem, dtype: np.dtype) -> Iterator[Rewrite]:
    multiplier = max(problem.in_channels, problem.out_channels)
    if not (_kernels.is_depthwise(problem, dtype) and multiplier <= _MAX_MULTIPLIER):
        yield from candidates(pass_, problem, dtype)
    if problem.members > 1:
        each = choose_rewrite(pass_, one_member(problem), dtype)
        if can_stack(each.inner, dtype):
            yield Stack(problem, each)


@functools.lru_cache(4096)
def choose_rewrite(pass_: Pass, problem: Problem, dtype: np.dtype) -> Rewrite:
    """For a problem that is not empty and has no negative padding."""

    def time(rewrite: Rewrite) -> float:
        return cost.time(pass_, rewrite, dtype)

    plain = Rewrite(problem)
    # The model knows the tensor cores only. Without them, zeros cost as much as any weight.
    if not problem.uses_tensor_cores(dtype) or time(plain) < _LEAST_MICROSECONDS:
        return plain
    lean = (r for r in _worth_trying(pass_, problem, dtype) if _is_lean(r, dtype))
    best = min(lean, key=time, default=plain)
    return best if _LEAST_GAIN * time(best) < time(plain) else plain
