"""Plans, by rule alone, how a call runs on CUDA. The lowering runs that; `explain` prints it."""

import dataclasses
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._runtime.options import Options
from .._runtime.target import local_target
from .._sharding.mode import Mode
from . import choice, cost, workspace
from .call import Call
from .kernels import Engines, specific_workspace
from .pieces import Pieces
from .problem import ROLES, Axis, Pass, Problem
from .rewrites import Parts, Rewrite, in_parts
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
    engines: Engines
    cut: Cut  # What negative padding first takes off each end of x's spatial axes.
    rewrite: Rewrite
    rewrite_reason: str
    operand_dtype: np.dtype  # These two are the handler's.
    result_dtype: np.dtype
    dtype_reason: str  # Why they are not the call's, if so.
    workspace: Workspace
    outputs_last: bool  # cuDNN's fast engines want w's output channels first, and our kernels last.
    region: tuple[tuple[str, Any], ...] = ()  # The attributes of its region, if it takes one.
    pieces: Pieces = Pieces()  # noqa: RUF009


Plan = NativePlan | OtherPlan


def _trim_axis(axis: Axis) -> tuple[Axis, tuple[int, int]]:
    start = max(-axis.low, 0)
    axis = dataclasses.replace(axis, size=axis.size - start, low=axis.low + start)
    end = max(-axis.high, 0)
    return dataclasses.replace(axis, size=max(axis.size - end, 0)), (start, end)


def trim(problem: Problem) -> tuple[Problem, Cut]:
    """Returns the problem without negative padding, and what that padding cuts off x."""
    for field, name in (("stride", "strides"), ("dilation", "dilation"), ("low", "padding")):
        if max(map(abs, problem.along(field))) > _LARGEST_STEP:
            raise ValueError(
                f"jax_cudnn_conv: on CUDA, {name} must be at most {_LARGEST_STEP}. Got {problem}."
            )
    axes, cut = zip(*map(_trim_axis, problem.axes), strict=True)
    return dataclasses.replace(problem, axes=axes), cut


def _engines(call: Call, problem: Problem) -> Engines:
    engine = call.options.engine
    named_pass, slash, _ = engine.partition("/")
    if slash and named_pass != str(call.pass_):  # A name binds only the pass that it starts with.
        engine = "auto"
    if engine == "auto" and choice.cudnn_mixes_members(call.pass_, problem, call.operand_dtype):
        engine = "kernel"
    return Engines(local_target(), engine)


def _has_precise_kernel(
    call: Call, engines: Engines, problem: Problem, dtype: np.dtype, result_dtype: np.dtype
) -> bool:
    """Whether a weight gradient of ours races, with the room to split its sums. Ours keep their
    sums short and in float32, and only engines that do so too can beat them."""
    limit = call.options.workspace_limit
    has_room = limit is None or limit >= workspace.ample(problem)
    return has_room and bool(engines.estimates(Pass.WGRAD, problem, dtype, result_dtype).kernels)


def _rewrite(
    call: Call, engines: Engines, problem: Problem, dtype: np.dtype, result_dtype: np.dtype
) -> tuple[Rewrite, str]:
    rewrite, reason = Rewrite(problem), "the options forbid rewrites"
    if call.options.rewrites and call.options.engine != "kernel":
        # An engine's name holds for the shape that `explain` printed it for.
        usual = Engines(engines.target) if "/" in engines.engine else engines
        rewrite, reason = choice.choose_rewrite(call.pass_, problem, dtype, usual)
    if call.pass_ is not Pass.WGRAD:
        return rewrite, reason
    if _has_precise_kernel(call, engines, rewrite.inner, dtype, result_dtype):
        return rewrite, reason
    parts = in_parts(rewrite, dtype)
    return parts, reason if parts is rewrite else "so long a sum would lose precision in one piece"


def _widening_obstacle(call: Call, engines: Engines, inner: Problem) -> str:
    """Why the handler cannot give float32 from the 16-bit operands as they are."""
    dtype, limit = call.operand_dtype, call.options.workspace_limit
    if call.pass_ is Pass.WGRAD:
        is_ours = "/eng" not in engines.engine
        if is_ours and _has_precise_kernel(call, engines, inner, dtype, _FLOAT32):
            return ""
        return "cuDNN has no fast weight gradient from 16 bits to 32"
    size, _ = workspace.wanted(call.pass_, inner, dtype, _FLOAT32, engines)
    if limit is not None and limit < size:
        return "workspace_limit leaves no room for the engines that need float32 copies"
    return ""


class _Form(NamedTuple):
    """The rewrite and the dtypes are chosen together, as they depend on each other."""

    rewrite: Rewrite
    rewrite_reason: str
    operand_dtype: np.dtype
    result_dtype: np.dtype
    dtype_reason: str


def _form(call: Call, engines: Engines, problem: Problem) -> _Form:
    dtype, why = call.operand_dtype, ""
    if dtype.itemsize == 2 and call.dtype == _FLOAT32:
        rewrite, reason = _rewrite(call, engines, problem, dtype, _FLOAT32)
        if not (why := _widening_obstacle(call, engines, rewrite.inner)):
            return _Form(rewrite, reason, dtype, _FLOAT32, "")
    if call.dtype != dtype:
        with jax.numpy_dtype_promotion("standard"):
            dtype = np.dtype(jnp.promote_types(dtype, call.dtype))
        why = why or f"no engine goes from {call.operand_dtype} to {call.dtype}"
    rewrite, reason = _rewrite(call, engines, problem, dtype, dtype)
    inner = rewrite.dtype(dtype)
    return _Form(
        rewrite, reason, inner, inner, why if inner == dtype else "its sums are yet to be added up"
    )


def _native_plan(call: Call, problem: Problem, cut: Cut) -> NativePlan:
    engines = _engines(call, problem)
    form = _form(call, engines, problem)
    inner = (call.pass_, form.rewrite.inner, form.operand_dtype, form.result_dtype)
    size, purpose = workspace.wanted(*inner, engines)
    scratch = workspace.fit(size, purpose, form.rewrite.stack, call.options.workspace_limit)
    estimates = engines.estimates(*inner)
    needs = [kernel.least_workspace for kernel in estimates.kernels]
    ours_run = bool(needs) and scratch.each >= max(needs)
    return NativePlan(
        call=call,
        engines=engines,
        cut=cut,
        **form._asdict(),
        workspace=scratch,
        outputs_last=ours_run and estimates.outputs_last,
    )


def _needs_the_handler(options: Options) -> bool:
    """Whether an option asks for what XLA's convolution would not heed."""
    is_limited = options.workspace_limit is not None or options.deterministic
    return is_limited or options.engine != "auto" or options.fallback == "error"


def _why_xla_is_faster(plan: NativePlan) -> str:
    call, dtype = plan.call, plan.operand_dtype
    if _needs_the_handler(call.options):
        return ""
    xla = cost.of_xla(call, plan.rewrite.outer, dtype, plan.engines)
    ours = cost.of_handler(call.pass_, plan.rewrite, dtype, plan.engines)
    # XLA does not keep a long sum precise.
    is_for_precision = isinstance(plan.rewrite, Parts)
    return xla.reason if xla.microseconds < 0.999 * ours and not is_for_precision else ""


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


def plan_if_left(call: Call, mode: Mode, obstacle: str = "") -> OtherPlan | None:
    """Returns a plan only if the handler cannot run the call, whatever its shape."""
    if call.problem.is_empty:
        return OtherPlan(call, "zeros", "a tensor is empty")
    obstacle = _obstacle(call) or mode.obstacle or obstacle or local_target().obstacle
    return OtherPlan(call, "xla", obstacle) if obstacle else None


def make_plan(call: Call, mode: Mode = Mode.WHOLE) -> Plan:
    if left := plan_if_left(call, mode):
        return left
    problem, cut = trim(call.problem)
    if problem.is_empty:
        return OtherPlan(call, "zeros", "the windows cover nothing but padding")
    if mode is Mode.AUTOMATIC:
        return OtherPlan(call, "shards", "on shards whose shapes XLA will choose when it compiles")
    plan = _native_plan(call, problem, cut)
    if reason := _why_xla_is_faster(plan):
        return OtherPlan(call, "xla", reason)
    return plan


def gives_float32_for_free(call: Call, mode: Mode) -> bool:
    """Whether a call of 16-bit operands runs on the same kernels, and with no copy, if its result
    is float32. Only a weight gradient that no mesh divides can."""
    if call.pass_ is not Pass.WGRAD or mode is not Mode.WHOLE:
        return False
    plan = make_plan(dataclasses.replace(call, dtype=_FLOAT32))
    if not isinstance(plan, NativePlan) or plan.operand_dtype != call.dtype:
        return False
    target = plan.engines.target
    if target.is_portable or plan.engines.engine != "auto" or not plan.rewrite.keeps("w"):
        return False
    return specific_workspace(plan.rewrite.inner, call.dtype, _FLOAT32, target) is not None
