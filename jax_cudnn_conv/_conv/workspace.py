"""Scratch memory for a pass, by a rule, so that the program does not depend on a timing."""

import dataclasses

import jax
import numpy as np

from .._runtime.custom_call import VECTOR_BYTES
from .._runtime.library import compute_capability
from . import kernels
from .problem import ROLES, Pass, Problem, round_up

_KIB, _MIB = 1 << 10, 1 << 20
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
    pass_: Pass, problem: Problem, dtype: np.dtype, result_dtype: np.dtype
) -> tuple[int, str]:
    """The bytes for one member, and what they are for."""
    if result_dtype != dtype and pass_ is not Pass.WGRAD:
        copies = sum(round_up(4 * problem.elements(role), _ALIGNMENT) for role in pass_.operands)
        size = wanted(pass_, problem, result_dtype, result_dtype)[0] + copies
        return size, "float32 copies of the operands, should no engine take them as they are"
    x, w, y = map(problem.elements, ROLES)
    # Engines that split their sums keep partial results, which weight gradients depend on most.
    # Those of a large result would not fit anyway, and it has enough tiles without splitting.
    partial_sums = 16 * _MIB if 4 * problem.elements(pass_.result) <= 16 * _MIB else 2 * _MIB
    ceiling = ample(problem) if pass_ is Pass.WGRAD else partial_sums + w * dtype.itemsize
    ours = kernels.least_workspace(pass_, problem, dtype)
    size = max(min(4 * (x + y) + 64 * w + 256 * _KIB, ceiling), ours or 0)
    if any(offer.is_specific for offer in kernels.leading_offers(pass_, problem, dtype)):
        size += round_up(w * dtype.itemsize, _ALIGNMENT)  # cuDNN then runs on a copy of the kernel.
    if copies := _copies(pass_, problem, dtype):
        return size + copies, "partial sums, and cuDNN's copies of the activations"
    return size, "partial sums"


def on_this_gpu(problem: Problem, dtype: np.dtype, result_dtype: np.dtype) -> int | None:
    """All that a weight gradient needs if this machine's GPU has a kernel of its own for it. Any
    other GPU can still run it in that."""
    device = jax.local_devices()[0]  # The default one may differ between a lowering and `explain`.
    if (capability := compute_capability(device)) is None:
        return None
    return kernels.specific_workspace(problem, dtype, result_dtype, capability, device.core_count)


def _copies(pass_: Pass, problem: Problem, dtype: np.dtype) -> int:
    """Many of cuDNN's engines copy the activations to pad their channels to whole vectors, to
    gather a group's channels, or to round or rearrange float32."""
    ours = kernels.portable_offers(pass_, problem, dtype)
    is_channelwise = problem.is_depthwise and (problem.groups > 1 or problem.out_channels == 1)
    if ours and (is_channelwise or problem.is_matrix_product):
        return 0
    channels = (problem.in_channels, problem.out_channels)
    vector = max(VECTOR_BYTES // dtype.itemsize, 4)
    x, y = problem.elements("x"), problem.elements("y")
    padded = sum(n // c * round_up(c, vector) for n, c in zip((x, y), channels, strict=True))
    size = padded * dtype.itemsize
    is_plain = problem.has_plain_groups and not any(count % vector for count in channels)
    if is_plain and dtype.itemsize == 2 and (problem.groups == 1 or ours):
        return 0
    is_strided = pass_ is Pass.DGRAD and max(problem.along("stride")) > 1
    has_odd_groups = problem.groups > 1 and (problem.rank == 3 or is_strided)
    is_usual = pass_ is not Pass.WGRAD and not has_odd_groups
    if is_plain and is_usual and problem.uses_tensor_cores(dtype):
        return size if size <= _FEW_COPIED_BYTES else 0  # The best engines need none.
    if ours:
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
