"""Runs a plan on one device."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from .._runtime import custom_call
from . import kernels
from .attributes import TARGET, attributes
from .plan import NativePlan, OtherPlan, Plan
from .rewrites import move_axis


def _call_handler(
    plan: NativePlan,
    pair: Sequence[jax.Array],
    more_operands: Sequence[jax.Array],
    more_results: Sequence[jax.ShapeDtypeStruct],
    aliases: dict[int, int] | None,
) -> list[jax.Array]:
    """Takes the inner pass's two operands, and returns its result and then the further ones."""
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
    if first := plan.pieces.result:
        more_results = [*more_results, wanted.update(shape=(*shape[:-1], shape[-1] - first))]
        wanted = wanted.update(shape=(*shape[:-1], first))
    result, *others = custom_call.call(
        TARGET,
        attributes(plan),
        [*operands, *more_operands],
        [wanted, *more_results],
        plan.workspace.total,
        aliases,
    )
    return [move_axis(result, len(stack), -1) if role == transposed else result, *others]


def run_native(
    plan: NativePlan,
    a: jax.Array,
    b: jax.Array,
    more_operands: Sequence[jax.Array] = (),
    more_results: Sequence[jax.ShapeDtypeStruct] = (),
    aliases: dict[int, int] | None = None,
) -> list[jax.Array]:
    """Returns the first result, then `more_results`. Those and `more_operands` are a region's,
    and any second pieces follow them."""
    call, rewrite, pass_ = plan.call, plan.rewrite, plan.call.pass_
    others: list[jax.Array] = []

    def run_inner(*pair: jax.Array) -> jax.Array:
        result, *others[:] = _call_handler(plan, pair, more_operands, more_results, aliases)
        return result

    def resize_x(x: jax.Array, sign: int) -> jax.Array:
        if not any(map(any, plan.cut)):
            return x
        edges = [(sign * start, sign * end, 0) for start, end in plan.cut]
        return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])

    if pass_.operands[0] == "x":
        a = resize_x(a, -1)
    result = rewrite.run(pass_, a, b, run_inner).astype(call.dtype)
    return [resize_x(result, +1) if pass_.result == "x" else result, *others]


def refuse_fallback(plan: OtherPlan) -> None:
    call = plan.call
    if plan.route == "xla" and call.options.fallback == "error":
        raise RuntimeError(
            f"jax_cudnn_conv: the {call.pass_} of {call.problem} would use XLA's convolution, "
            f'because {plan.reason}. Set the option fallback="allow" to accept that.'
        )


def run_plan(plan: Plan, a: jax.Array, b: jax.Array) -> jax.Array:
    if isinstance(plan, NativePlan):
        return run_native(plan, a, b)[0]
    refuse_fallback(plan)
    return plan.call.zeros() if plan.route == "zeros" else plan.call.run_in_xla(a, b)
