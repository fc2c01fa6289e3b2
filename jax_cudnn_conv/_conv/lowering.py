"""Lowering rules: the plan on CUDA, and lax on every other platform."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .._runtime import custom_call
from .._runtime.jax_private import with_numbered_devices
from .._runtime.x64 import x64_for
from .._sharding import automatic, explicit
from .._sharding.mode import Mode, mode_of_lowering
from . import kernels
from .attributes import TARGET, attributes
from .call import Call, Term
from .plan import NativePlan, Plan, make_plan
from .rewrites import move_axis
from .shard import Run, ShardedCall


def _call_handler(
    plan: NativePlan,
    pair: Sequence[jax.Array],
    more_operands: Sequence[jax.Array],
    more_results: Sequence[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """From the inner pass's two operands to its result, and the others."""
    problem, pass_ = plan.rewrite.inner, plan.call.pass_
    role = pass_.result
    stack = (plan.rewrite.stack,) if plan.rewrite.stack > 1 else ()
    # Plain transposes, which XLA can fuse with a cast of the kernel or cancel against others.
    transposed = None if plan.outputs_last else "w"
    operands = [
        move_axis(array, -1, len(stack)) if name == transposed else array
        for name, array in zip(
            pass_.operands, (a.astype(plan.operand_dtype) for a in pair), strict=True
        )
    ]
    shape = kernels.outputs_first(problem, role) if role == transposed else problem.shape(role)
    wanted = jax.ShapeDtypeStruct((*stack, *shape), plan.result_dtype)
    result, *others = custom_call.call(
        TARGET,
        attributes(plan),
        [*operands, *more_operands],
        [wanted, *more_results],
        plan.workspace.total,
    )
    return [move_axis(result, len(stack), -1) if role == transposed else result, *others]


def _as_handled(term: Term, array: jax.Array) -> jax.Array:
    """The handler knows the bias of a single example as an ordinary one."""
    return array[0] if term.by_example and len(array) == 1 else array


def run_native(
    plan: NativePlan,
    a: jax.Array,
    b: jax.Array,
    *terms: jax.Array,
    more_operands: Sequence[jax.Array] = (),
    more_results: Sequence[jax.ShapeDtypeStruct] = (),
) -> list[jax.Array]:
    """Returns the pass's result and then `more_results`. Those and `more_operands` belong to a
    fused reduction."""
    call, rewrite, pass_ = plan.call, plan.rewrite, plan.call.pass_
    others: list[jax.Array] = []

    def run_inner(*pair: jax.Array) -> jax.Array:
        inner = map(_as_handled, call.terms, terms) if plan.takes_epilogue else ()
        result, *others[:] = _call_handler(plan, pair, [*inner, *more_operands], more_results)
        return result

    def resize_x(x: jax.Array, sign: int) -> jax.Array:
        if not any(map(any, plan.cut)):
            return x
        edges = [(sign * start, sign * end, 0) for start, end in plan.cut]
        return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])

    if pass_.operands[0] == "x":
        a = resize_x(a, -1)
    result = rewrite.run(pass_, a, b, run_inner)
    if not plan.takes_epilogue:
        result = result.astype(call.dtype)
        result = call.finish(resize_x(result, +1) if pass_.result == "x" else result, terms)
    return [result, *others]


def run_plan(plan: Plan, *operands: jax.Array) -> jax.Array:
    call = plan.call
    if isinstance(plan, NativePlan):
        return run_native(plan, *operands)[0]
    if plan.route == "shards":
        return automatic.run_on_shards(ShardedCall(call, _run_on_cuda), *operands)
    if plan.route == "zeros":
        return call.zeros(operands[2:])
    if call.options.fallback == "error":
        raise RuntimeError(
            f"jax_cudnn_conv: the {call.pass_} of {call.problem} would use XLA's convolution, "
            f'because {plan.reason}. Set the option fallback="allow" to accept that.'
        )
    return call.run_in_xla(*operands)


def _run_on_cuda(call: Call, *operands: jax.Array, mode: Mode = Mode.WHOLE) -> jax.Array:
    return run_plan(make_plan(call, mode), *operands)


def _lower(ctx: Any, operands: Any, call: Call, mode: Mode, run: Run) -> Any:
    """On each shard if the types say what those are, and else on whole tensors."""
    function: Callable[..., jax.Array]
    if mode is Mode.EXPLICIT and not call.problem.is_empty:
        function = partial(explicit.run_on_shards, ShardedCall(call, run))
    else:
        function = explicit.with_automatic_axes(partial(run, call), ctx.avals_out[0])
    with x64_for(*ctx.avals_in, *ctx.avals_out):
        return mlir.lower_fun(function, multiple_results=False)(ctx, *operands)


def register(primitive: Primitive, **fixed: Any) -> None:
    """Its parameters, with those that are `fixed`, must be the fields of a `Call`."""

    def call_of(ctx: Any, params: dict[str, Any]) -> Call:
        return Call(operand_dtype=ctx.avals_in[0].dtype, **fixed, **params)

    def lower_with_lax(ctx: Any, *operands: Any, **params: Any) -> Any:
        return _lower(ctx, operands, call_of(ctx, params), mode_of_lowering(ctx), Call.run_in_xla)

    def lower_for_cuda(ctx: Any, *operands: Any, **params: Any) -> Any:
        call, mode = call_of(ctx, params), mode_of_lowering(ctx)
        if mode is Mode.AUTOMATIC and make_plan(call, mode).route == "shards":
            ctx = with_numbered_devices(ctx)
        return _lower(ctx, operands, call, mode, partial(_run_on_cuda, mode=mode))

    mlir.register_lowering(primitive, lower_with_lax)
    mlir.register_lowering(primitive, lower_for_cuda, platform="cuda")
