"""Scratch memory for a pass, by a rule, so that the program does not depend on a timing."""

import dataclasses

import numpy as np

from .._runtime.custom_call import VECTOR_BYTES
from .kernels import Engines, specific_workspace
from .problem import ROLES, Pass, Problem, round_up

_KIB, _MIB = 1 << 10, 1 << 20
_USUAL_TAPS = 512  # For more, cuDNN's tensor-core engines for float32 all need copies.
_MAX_LANES, _ALIGNMENT = 4, 256  # The handler refuses others.
_FEW_COPIED_BYTES, _MANY_COPIED_BYTES = 16 * _MIB, 256 * _MIB


@dataclasses.dataclass(frozen=True)
class Workspace:
    lanes: int  # How many members of a stack run at once.
    each: int  # Bytes for each of them.
    reason: str

    @property
    def total(self) -> int:
        return self.lanes * self.each


def ample(problem: Problem) -> int:
    """The bytes in which a weight gradient, ours or cuDNN's, can split its sums as it likes."""
    return max(32 * _MIB, 8 * problem.elements("w"))


def wanted(
    pass_: Pass, problem: Problem, dtype: np.dtype, result_dtype: np.dtype, engines: Engines
) -> tuple[int, str]:
    """The bytes for one member, and what they are for."""
    _, ours, outputs_last = engines.estimates(pass_, problem, dtype, result_dtype)
    least = max((kernel.least_workspace for kernel in ours), default=0)
    if result_dtype != dtype and pass_ is not Pass.WGRAD:
        copies = sum(round_up(4 * problem.elements(role), _ALIGNMENT) for role in pass_.operands)
        size = wanted(pass_, problem, result_dtype, result_dtype, engines)[0] + copies
        purpose = "float32 copies of the operands, should no engine take them as they are"
        return max(size, least), purpose
    x, w, y = map(problem.elements, ROLES)
    # Engines that split their sums keep partial results, which weight gradients depend on most.
    # Those of a large result would not fit anyway, and it has enough tiles without splitting.
    partial_sums = 16 * _MIB if 4 * problem.elements(pass_.result) <= 16 * _MIB else 2 * _MIB
    ceiling = ample(problem) if pass_ is Pass.WGRAD else partial_sums + w * dtype.itemsize
    size = max(min(4 * (x + y) + 64 * w + 256 * _KIB, ceiling), least)
    if outputs_last:  # cuDNN then runs on a transposed copy of the weights.
        size += round_up(w * dtype.itemsize, _ALIGNMENT)
    if ours and pass_ is Pass.WGRAD and engines.engine == "auto" and not engines.target.is_portable:
        size = min(size, specific_workspace(problem, dtype, result_dtype, engines.target) or size)
    if copies := _copies(pass_, problem, dtype, engines):
        return size + copies, "partial sums, and cuDNN's copies of the activations"
    return size, "partial sums"


def _copies(pass_: Pass, problem: Problem, dtype: np.dtype, engines: Engines) -> int:
    """Many of cuDNN's engines copy the activations to pad their channels to whole vectors, to
    gather a group's channels, or to round or rearrange float32."""
    ours = engines.estimates(pass_, problem, dtype).kernels
    is_channelwise = problem.is_depthwise and (problem.groups > 1 or problem.out_channels == 1)
    is_hopeless = any(kernel.is_favourite or engines.engine == "kernel" for kernel in ours)
    if is_hopeless or (ours and (is_channelwise or problem.is_matrix_product)):
        return 0
    channels = (problem.in_channels, problem.out_channels)
    vector = max(VECTOR_BYTES // dtype.itemsize, 4)
    x, y = problem.elements("x"), problem.elements("y")
    sizes = [
        n // c * round_up(c, vector) * dtype.itemsize for n, c in zip((x, y), channels, strict=True)
    ]
    size, odd = sum(sizes), sum(n for n, c in zip(sizes, channels, strict=True) if c % vector)
    is_plain = problem.has_plain_groups and not odd
    if is_plain and dtype.itemsize == 2 and (problem.groups == 1 or ours):
        return 0
    is_strided = pass_ is Pass.DGRAD and max(problem.along("stride")) > 1
    has_odd_groups = problem.groups > 1 and (problem.rank == 3 or is_strided)
    is_usual = pass_ is not Pass.WGRAD and not has_odd_groups and problem.taps <= _USUAL_TAPS
    if is_plain and is_usual and problem.uses_tensor_cores(dtype):
        return size if size <= _FEW_COPIED_BYTES else 0  # The best engines need none.
    if ours:  # An engine that copies a tensor even though its channels suit would lose to them.
        size = odd if odd and problem.groups == 1 else size
        return size if size <= _MANY_COPIED_BYTES else 0
    # Without room, only an engine that is a hundred times slower would be left.
    return min(size, max(_MANY_COPIED_BYTES, 2 * (x + y) * dtype.itemsize))


def fit(size: int, reason: str, members: int, limit: int | None) -> Workspace:
    lanes, aligned = min(members // 2, _MAX_LANES), round_up(size, _ALIGNMENT)
    if limit is not None:
        lanes = min(lanes, int(limit) // aligned)
        if limit < size:
            size, reason = int(limit), "all that workspace_limit allows"
    return Workspace(lanes, aligned, reason) if lanes > 1 else Workspace(1, size, reason)
