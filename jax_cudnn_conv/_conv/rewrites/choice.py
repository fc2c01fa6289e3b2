"""Which rewrite a pass gets: the cheapest by the cost model, among those that are safe and lean."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from ..._runtime.custom_call import VECTOR_BYTES
from .. import kernels
from ..problem import ROLES, Pass, Problem
from . import cost, groups
from .outline import Figure, Outline, outline_of
from .rewrite import Rewrite
from .stack import Stack, can_stack, one_member
from .survey import Survey, surveys

_LEAST_GAIN = 1.2  # The model is rough, and a layer as it is keeps its NaNs in place.
_LEAST_MICROSECONDS = 20  # Below this, another kernel costs what a rewrite could gain.
_SPARE_BYTES = 32 << 20  # As much as a workspace.
_MAX_MULTIPLIER = 4  # Up to here, the depthwise kernels are as good as it gets.
_MAX_WINDOW = 32  # Beyond it, whether cuDNN offers a tensor-core engine is unpredictable.
_WIDE_CHANNELS = 64  # As many as a product on the tensor cores has rows.
_PACKED_BYTES = 32  # cuDNN merges groups of fewer channels itself, with zero weights.
_IMMODEST = 1e9  # Microseconds.
_HOPED_RATE, _SHORTLIST = 1.6e8, 4  # The rate is that of our kernels for up to 32 channels.


def _mixes_members(pass_: Pass, outer: Problem, o: Outline, dtype: np.dtype) -> Figure:
    """Whether cuDNN could merge groups of two members, and so carry a NaN from one to the other."""
    if outer.members == 1 or o.stack > 1 or pass_ is Pass.WGRAD:
        return np.False_
    first, second = o.inputs * dtype.itemsize, o.outputs * dtype.itemsize
    own = o.groups // outer.members
    is_narrow = (np.maximum(first, second) < _PACKED_BYTES) & (np.minimum(o.inputs, o.outputs) > 1)
    return is_narrow & (own * first % _PACKED_BYTES + own * second % _PACKED_BYTES > 0)


def _is_modest(outer: Problem, o: Outline, dtype: np.dtype) -> Figure:
    """Whether it copies about the layer's own tensors at most, and brings no new long window."""
    copied = sum(o.copies[role] * o.moved(outer, role) for role in ROLES)
    lean = copied <= sum(map(outer.elements, ROLES)) + _SPARE_BYTES / dtype.itemsize
    # A grouped layer with a long window runs far better as its own adjoint.
    same = (outer.groups > 1) & o.keeps_window
    return lean & (np.logical_not(o.copies["w"]) | same | (o.longest_window <= _MAX_WINDOW))


def _fills_dense_kernels(pass_: Pass, problem: Problem, dtype: np.dtype) -> bool:
    """They then run near the floor, so on their GPUs a copy of an activation can only lose."""
    is_wide = min(problem.in_channels, problem.out_channels) >= _WIDE_CHANNELS
    return is_wide and any(o.is_specific for o in kernels.leading_offers(pass_, problem, dtype))


@dataclasses.dataclass(frozen=True)
class Search:
    """Among the rewrites of one pass."""

    pass_: Pass
    problem: Problem
    dtype: np.dtype
    may_widen: bool

    def surveys(self) -> Iterator[Survey]:
        vector = VECTOR_BYTES // self.dtype.itemsize
        return surveys(self.pass_, self.problem, (vector, 2 * vector))

    def is_safe(self, o: Outline) -> Figure:
        return ~_mixes_members(self.pass_, self.problem, o, self.dtype)

    def _handicap(self, o: Outline) -> Figure:
        """Added to the time, it puts those that are not modest last, and rules others out."""
        pass_, problem, dtype = self.pass_, self.problem, self.dtype
        may_run = self.is_safe(o)
        if pass_ is Pass.WGRAD and dtype.itemsize == 2 and not self.may_widen:
            may_run = may_run & np.logical_not(o.adds_up)
        if o.stack == 1 and _fills_dense_kernels(pass_, problem, dtype):
            may_run = may_run & np.logical_not(o.copies["x"] | o.copies["y"])
        return np.where(may_run, np.where(_is_modest(problem, o, dtype), 0, _IMMODEST), np.inf)

    def score(self, rewrite: Rewrite) -> float:
        widens = rewrite.dtypes(self.pass_, self.dtype)[1] != self.dtype
        if widens and not kernels.keeps_sums_in_float32(rewrite.inner, self.dtype):
            return math.inf
        return cost.time(self.pass_, rewrite, self.dtype) + self._handicap(outline_of(rewrite))

    def _shortlist(self, survey: Survey, goal: float) -> Iterator[Rewrite]:
        """An outline does not tell whether a kernel of ours would run. So these are the best if
        none does, and the best if one does."""
        o = survey.outline()
        handicap, chosen = self._handicap(o), set[int]()
        rates: list[Figure] = [0.0]
        if self.dtype.itemsize == 2:
            rates.append(np.where(np.maximum(o.inputs, o.outputs) <= 32, _HOPED_RATE, 1))
        for rate in rates:
            scores = handicap + cost.estimate(self.pass_, self.problem, o, self.dtype, rate)
            scores, first = np.unique(np.broadcast_to(scores, survey.shape), return_index=True)
            chosen.update(first[scores < goal][: _SHORTLIST if np.ndim(rate) else 1])
        return (survey[index] for index in sorted(chosen))

    def best(self, goal: float) -> tuple[Rewrite, float]:
        """With its score. If none is below the `goal`, the problem stays as it is."""
        problem, found = self.problem, list[Rewrite]()
        multiplier = max(problem.in_channels, problem.out_channels)
        if not (problem.is_depthwise and multiplier <= _MAX_MULTIPLIER):
            found += groups.candidates(problem)
            found += (r for survey in self.surveys() for r in self._shortlist(survey, goal))
        if problem.members > 1:
            each, _ = choose_rewrite(self.pass_, one_member(problem), self.dtype, self.may_widen)
            if can_stack(each.inner, self.dtype):
                found.append(Stack(problem, each))
        scored = [(Rewrite(problem), goal), *((r, self.score(r)) for r in found)]
        return min(scored, key=lambda pair: pair[1])


@functools.lru_cache(4096)
def choose_rewrite(
    pass_: Pass, problem: Problem, dtype: np.dtype, may_widen: bool
) -> tuple[Rewrite, str]:
    """With the reason. The problem is not empty and has no negative padding. `may_widen` says
    whether our own kernels are there to give a 16-bit weight gradient in float32."""
    plain, search = Rewrite(problem), Search(pass_, problem, dtype, may_widen)
    if not problem.uses_tensor_cores(dtype):
        return plain, "without tensor cores, a rewrite's zeros would cost as much as any weight"
    if not search.is_safe(outline_of(plain)):
        apart, _ = search.best(math.inf)
        return apart, "cuDNN could otherwise carry a NaN between the members of a vmap"
    if (time := cost.time(pass_, plain, dtype)) < _LEAST_MICROSECONDS:
        return plain, "the layer is too small to gain from a rewrite"
    best, score = search.best(time / _LEAST_GAIN)
    if score < time / _LEAST_GAIN:
        return best, f"it promises to be {time / score:.1f}x as fast"
    return plain, f"no rewrite promises to be {_LEAST_GAIN}x as fast"
