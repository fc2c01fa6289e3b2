"""Plans, by rule alone, how a call runs on CUDA. The lowering runs that; `explain` prints it."""

import dataclasses
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from .._runtime.custom_call import VECTOR_BYTES
from .._runtime.options import Options
from .._sharding.mode import Mode
from . import kernels, rewrites, workspace
from .call import Call
from .problem import ROLES, Axis, Pass, Problem
from .prospects import why_no_gain
from .rewrites import Rewrite
from .workspace import Workspace

NATIVE_DTYPES = ("float16", "bfloat16", "float32", "float64")
_FLOAT32 = np.dtype(np.float32)
_LARGEST_STEP = 2**31 - 1  # cuDNN keeps each in 32 bits.

Cut = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class OtherPlan:
    """XLA's convolution runs; or nothing, as all is zeros; or the shards get plans of their own."""

    call: Call
    route: Literal["xla", "zeros", "shards"]
    reason: str


@dataclasses.dataclass(frozen=True)
class NativePlan:
    """Our handler runs the rewrite's inner problem."""

    route: ClassVar[Literal["native"]] = "native"
    call: Call
    cut: Cut  # What negative padding first takes off each end of x's spatial axes.
    rewrite: Rewrite
    rewrite_reason: str
    operand_dtype: np.dtype  # These two are the handler's.
    result_dtype: np.dtype
    dtype_reason: str  # Why they are not the call's, if so.
    fusion_obstacle: str  # Why XLA applies the epilogue, if it does.
    workspace: Workspace
    outputs_last: bool  # cuDNN's fast engines want w's output channels first, and our kernels last.
    reduction: tuple[tuple[str, Any], ...] = ()  # The attributes of a norm's sums, if it takes any.

    @property
    def pass_(self) -> Pass:
        return self.rewrite.inner_pass(self.call.pass_)

    @property
    def takes_epilogue(self) -> bool:
        return self.call.epilogue is not None and not self.fusion_obstacle


Plan = NativePlan | OtherPlan


def _trim_axis(axis: Axis) -> tuple[Axis, tuple[int, int]]:
    start = max(-axis.low, 0)
    axis = dataclasses.replace(axis, size=axis.size - start, low=axis.low + start)
    end = max(-axis.high, 0)
    return dataclasses.replace(axis, size=max(axis.size - end, 0)), (start, end)


def trim(problem: Problem) -> tuple[Problem, Cut]:
    """Without negative padding."""
    for field, name in (("stride", "strides"), ("dilation", "dilation"), ("low", "padding")):
        if max(map(abs, problem.along(field))) > _LARGEST_STEP:
            raise ValueError(
                f"jax_cudnn_conv: on CUDA, {name} must be at most {_LARGEST_STEP}. Got {problem}."
            )
    axes, cut = zip(*map(_trim_axis, problem.axes), strict=True)
    return dataclasses.replace(problem, axes=axes), cut


def _has_kernels(problem: Problem, options: Options) -> bool:
    """Whether the options leave our own weight gradients the room to split their sums."""
    limit = options.workspace_limit
    return options.engine != "cudnn" and (limit is None or limit >= workspace.ample(problem))


def _has_precise_kernel(problem: Problem, dtype: np.dtype, options: Options) -> bool:
    return _has_kernels(problem, options) and kernels.keeps_sums_in_float32(problem, dtype)


def _may_widen(problem: Problem, options: Options) -> bool:
    """Whether the options let ours give a float32 weight gradient. cuDNN's would round it."""
    return _has_kernels(problem, options) and "wgrad/eng" not in options.engine


def _rewrite(call: Call, problem: Problem, dtype: np.dtype) -> tuple[Rewrite, str]:
    options = call.options
    rewrite, reason = Rewrite(problem), "the options forbid rewrites"
    if options.rewrites and options.engine != "kernel":
        may_widen = _may_widen(problem, options)
        rewrite, reason = rewrites.choose_rewrite(call.pass_, problem, dtype, may_widen)
    # Our own kernels keep their sums short, and only engines that do so can beat them.
    if call.pass_ is not Pass.WGRAD or _has_precise_kernel(rewrite.inner, dtype, options):
        return rewrite, reason
    parts = rewrites.in_parts(rewrite, dtype)
    return parts, reason if parts is rewrite else "so long a sum would lose precision in one piece"


def _widening_obstacle(call: Call, rewrite: Rewrite) -> str:
    """Why the handler cannot give float32 from the 16-bit operands as they are."""
    inner, dtype, options = rewrite.inner, call.operand_dtype, call.options
    if call.pass_ is Pass.WGRAD:
        if _may_widen(inner, options) and kernels.keeps_sums_in_float32(inner, dtype):
            return ""
        return "cuDNN has no fast weight gradient from 16 bits to 32"
    size, _ = workspace.wanted(rewrite.inner_pass(call.pass_), inner, dtype, _FLOAT32)
    if options.workspace_limit is not None and options.workspace_limit < size:
        return "workspace_limit leaves no room for the engines that need float32 copies"
    return ""


def _shape_and_dtypes(call: Call, problem: Problem) -> tuple[Rewrite, str, np.dtype, np.dtype, str]:
    """They depend on each other: the rewrite and why, then the two dtypes and why."""
    dtype, why = call.operand_dtype, ""
    if dtype.itemsize == 2 and call.dtype == _FLOAT32:
        rewrite, reason = _rewrite(call, problem, dtype)
        if not (why := _widening_obstacle(call, rewrite)):
            return rewrite, reason, dtype, _FLOAT32, ""
    if call.dtype != dtype:
        with jax.numpy_dtype_promotion("standard"):
            dtype = np.dtype(jnp.promote_types(dtype, call.dtype))
        why = why or f"no engine goes from {call.operand_dtype} to {call.dtype}"
    rewrite, reason = _rewrite(call, problem, dtype)
    operands, result = rewrite.dtypes(call.pass_, dtype)
    return (
        rewrite,
        reason,
        operands,
        result,
        why if result == dtype else "its sums are yet to be added up",
    )


def _fusion_obstacle(
    call: Call, cut: Cut, rewrite: Rewrite, operands: np.dtype, result: np.dtype
) -> str:
    """The handler takes an epilogue only if it can hope to save a pass over the result. Otherwise
    XLA applies it, and can often join it to a neighbouring operation."""
    if call.epilogue is None:
        return ""
    if call.epilogue.dtype != call.dtype:
        return f"it is not cast back to {call.dtype}, and a {call.epilogue.dtype} result costs more"
    if result != call.dtype:
        return f"it converts the result to {call.dtype} anyway"
    if call.pass_.result == "x" and any(map(any, cut)):
        return "it pads the result anyway"
    if rewrite.stack > 1 or rewrite.copies(call.pass_.result):
        return "it copies the result anyway, for the rewrite"
    pass_, problem = rewrite.inner_pass(call.pass_), rewrite.inner
    if kernels.leading_offers(pass_, problem, operands):
        return ""
    if pass_ is not Pass.FPROP:
        return "cuDNN fuses nothing into an input gradient, which is how this layer runs"
    if not problem.uses_tensor_cores(operands):
        return "cuDNN fuses only on tensor cores, which this dtype or precision rules out"
    if problem.out_channels * operands.itemsize % VECTOR_BYTES:
        return f"cuDNN fuses only for output channels in multiples of {VECTOR_BYTES} bytes"
    return ""


def _native_plan(call: Call, problem: Problem, cut: Cut) -> NativePlan:
    rewrite, rewrite_reason, operands, result, dtype_reason = _shape_and_dtypes(call, problem)
    pass_, options = rewrite.inner_pass(call.pass_), call.options
    size, purpose = workspace.wanted(pass_, rewrite.inner, operands, result)
    if pass_ is Pass.WGRAD and options.engine != "cudnn":
        size = min(size, workspace.on_this_gpu(rewrite.inner, operands, result) or size)
    scratch = workspace.fit(size, purpose, rewrite.stack, options.workspace_limit)
    needed = kernels.least_workspace(pass_, rewrite.inner, operands)
    ours_run = needed is not None and scratch.each >= needed and options.engine != "cudnn"
    return NativePlan(
        call=call,
        cut=cut,
        rewrite=rewrite,
        rewrite_reason=rewrite_reason,
        operand_dtype=operands,
        result_dtype=result,
        dtype_reason=dtype_reason,
        fusion_obstacle=_fusion_obstacle(call, cut, rewrite, operands, result),
        workspace=scratch,
        outputs_last=ours_run or (pass_ is Pass.WGRAD and result != operands),
    )


def _obstacle(call: Call) -> str:
    problem = call.problem
    for dtype in (call.operand_dtype, call.dtype):
        if dtype.name not in NATIVE_DTYPES:
            return f"cuDNN has no {dtype.name} convolution"
    if not 1 <= problem.rank <= 3:
        return f"cuDNN takes 1 to 3 spatial axes, not {problem.rank}"
    if any(jax.export.is_symbolic_dim(size) for role in ROLES for size in problem.shape(role)):
        return "a size is symbolic"
    return ""


def make_plan(call: Call, mode: Mode = Mode.WHOLE) -> Plan:
    if call.problem.is_empty:
        return OtherPlan(call, "zeros", "a tensor is empty")
    if obstacle := _obstacle(call) or mode.obstacle:
        return OtherPlan(call, "xla", obstacle)
    problem, cut = trim(call.problem)
    if problem.is_empty:
        return OtherPlan(call, "zeros", "the windows cover nothing but padding")
    if mode is Mode.AUTOMATIC:
        return OtherPlan(call, "shards", "on shards whose shapes XLA will choose when it compiles")
    plan = _native_plan(call, problem, cut)
    if reason := why_no_gain(call, plan.rewrite, plan.operand_dtype):
        return OtherPlan(call, "xla", reason)
    return plan
