"""Plans whether a reduction is fused into a convolution's call, and makes that call."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._conv.attributes import attributes
from .._conv.call import Call
from .._conv.lowering import run_native
from .._conv.plan import NativePlan, make_plan
from .._conv.workspace import Workspace
from .._sharding.mode import Mode
from . import handler
from .reduction import Reduction

# Of a row. With fewer, tiles that keep to one row would be too small for the tensor cores.
_LEAST_POSITIONS = 256
_BYTES_PER_US = 3e6  # Of the kernel that would take the sums instead.


def plan_fused_reduction(
    call: Call, reduction: Reduction, x: Any, adds: bool, mode: Mode
) -> NativePlan | str:
    """The plan with the reduction in it, or else why there is none. x is the norm's input, and
    `adds` says whether another cotangent is added first."""
    values = jax.ShapeDtypeStruct(x.shape, call.dtype)
    if obstacle := handler.obstacle(reduction, values, x, call.options, mode):
        return obstacle
    if mode is not Mode.WHOLE:
        return "the arrays are sharded"
    plan = make_plan(call, mode)
    if not isinstance(plan, NativePlan):
        return plan.reason
    role, (rows, positions, _) = call.pass_.result, reduction.flat(x.shape)
    is_cropped = role == "x" and any(map(any, plan.cut))
    if not plan.rewrite.keeps(role) or is_cropped or plan.fusion_obstacle:
        return "XLA has yet to finish the convolution's result"
    if {plan.operand_dtype, plan.result_dtype} != {call.dtype}:
        return "the convolution changes the dtype"
    if rows > 1 and positions < _LEAST_POSITIONS and call.options.engine != "kernel":
        return "an example has too few positions"
    fused = reduction.attributes(x) | (
        {"residual": 1, "residual_dtype": call.dtype.name} if adds else {}
    )
    plan = dataclasses.replace(plan, reduction=tuple(fused.items()))
    _, kernels = plan.engines.estimate(attributes(plan))
    best = plan.engines.field(call.pass_, plan.rewrite.inner, call.dtype).kernels
    apart = x.size * x.dtype.itemsize / _BYTES_PER_US + (best[0].microseconds if best else 0)
    if not kernels or kernels[0].microseconds > 1.5 * apart:
        return "no kernel of ours that can take them runs the convolution"
    needs = [kernel.least_workspace for kernel in kernels]
    size, limit = max(plan.workspace.each, *needs), call.options.workspace_limit
    if limit is not None and limit < size:
        return "workspace_limit leaves no room for partial sums"
    return dataclasses.replace(plan, workspace=Workspace(1, size, "partial sums, a norm's too"))


def run_fused_reduction(
    plan: NativePlan,
    reduction: Reduction,
    operands: Sequence[jax.Array],
    other: Sequence[jax.Array],
    known: Sequence[jax.Array],
) -> list[jax.Array]:
    """The convolution's result and the sums."""
    shape = plan.call.problem.shape(plan.call.pass_.result)
    rows, _, channels = reduction.flat(shape)
    more = [*other, *handler.known_operands(known, shape, rows)]
    wanted = [jax.ShapeDtypeStruct((rows, channels), np.float32)] * reduction.results(plan.call)
    result, *sums = run_native(plan, *operands, more_operands=more, more_results=wanted)
    return [result, reduction.stack(shape, *sums)]
