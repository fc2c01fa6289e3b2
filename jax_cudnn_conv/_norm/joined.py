"""The primitive for a convolution together with a reduction of its result.

Its operands are the convolution's; for the backward sums, perhaps another cotangent to add, and
then those that the reduction knows. Its results are the convolution's, times the
activation's derivative if any, and the sums.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from .._conv.call import Call
from .._conv.primitives import PRIMITIVES
from .._conv.problem import Pass
from .._fusion.primitive import CARRIERS, FUSED, pass_of
from .._runtime.findings import Finding, current_findings, reporting
from .._runtime.jax_private import add_any_p, align_varying_axes, as_if_traced_with, equation_of
from .._runtime.options import Options
from .._sharding.mode import Mode, mode_of_lowering
from . import lowering, primitives
from .composite import composite
from .fusing import plan_fused_reduction, run_fused_reduction
from .primitives import GRADIENT_SUMS, small_type
from .reduction import Reduction


def _convolution(params: dict[str, Any]) -> tuple[Primitive, dict[str, Any], int]:
    """Its primitive, its parameters and the number of its operands."""
    if form := params["epilogue"]:
        return FUSED, params, 2 + len(form.terms)
    own = {key: params[key] for key in ("problem", "dtype", "options")}
    return PRIMITIVES[params["pass_"]], own, 2


def _parted(operands: Sequence[Any], reduction: Reduction, params: Any) -> list[Sequence[Any]]:
    """The convolution's, the other cotangent if there is one, and the known ones."""
    first, second = _convolution(params)[2], len(operands) - reduction.known
    return [operands[:first], operands[first:second], operands[second:]]


def _apart(*operands: jax.Array, reduction: Reduction, **params: Any) -> list[jax.Array]:
    (primitive, own, _), (given, other, known) = (
        _convolution(params),
        _parted(operands, reduction, params),
    )
    values = sum(other, primitive.bind(*given, **own))
    if known:
        return GRADIENT_SUMS.bind(values, *known, reduction=reduction, options=params["options"])
    return [values, primitives.constant_moments(values, reduction.rows, params["options"])]


def _abstract_eval(*operands: Any, reduction: Reduction, **params: Any) -> list[Any]:
    (primitive, own, _), (given, _, known) = (
        _convolution(params),
        _parted(operands, reduction, params),
    )
    values = primitive.abstract_eval(*given, **own)[0]
    x = (*known, values)[0]
    return [x.update(dtype=values.dtype), small_type(reduction, x)]


JOINED = composite("cudnn_conv_reduced", _apart, _abstract_eval)
CARRIERS.add(JOINED)
_jvp_apart = ad.primitive_jvps[JOINED]


def _jvp(primals: Any, tangents: Any, *, reduction: Reduction, **params: Any) -> Any:
    if reduction.known:
        return _jvp_apart(primals, tangents, reduction=reduction, **params)
    y, both = JOINED.bind(*primals, reduction=reduction, **params)
    primitive, own, _ = _convolution(params)
    # Without an activation the tangent does not use the rule's own result, which is never computed.
    _, dy = ad.primitive_jvps[primitive](primals, tangents, **own)
    return [y, both], [dy, ad.Zero(jax.typeof(both).to_tangent_aval())]


def plan_of(avals: Sequence[Any], mode: Mode, reduction: Reduction, **params: Any) -> Any:
    _, other, known = _parted(avals, reduction, params)
    x = (*known, _abstract_eval(*avals, reduction=reduction, **params)[0])[0]
    return plan_fused_reduction(
        Call(operand_dtype=avals[0].dtype, **params), reduction, x, bool(other), mode
    )


def run_on_cuda(
    plan: Any, mode: Mode, *operands: jax.Array, reduction: Reduction, **params: Any
) -> Any:
    given, other, known = _parted(operands, reduction, params)
    if not isinstance(plan, str):
        return run_fused_reduction(plan, reduction, given, other, known)
    if not other or mode is not Mode.WHOLE:
        return _apart(*operands, reduction=reduction, **params)
    primitive, own, _ = _convolution(params)
    values = [primitive.bind(*given, **own), *other]
    return lowering.cotangent_and_sums(reduction, params["options"], values, known)


def _lower_for_cuda(ctx: Any, *operands: Any, **params: Any) -> Any:
    mode = mode_of_lowering(ctx)
    plan = plan_of(ctx.avals_in, mode, **params)
    return lowering.lower(lambda *a: run_on_cuda(plan, mode, *a, **params), ctx, operands)


ad.primitive_jvps[JOINED] = _jvp
mlir.register_lowering(
    JOINED, lambda ctx, *a, **p: lowering.lower(lambda *b: _apart(*b, **p), ctx, a)
)
mlir.register_lowering(JOINED, _lower_for_cuda, platform="cuda")


@dataclasses.dataclass
class WithMoments:
    """Binds a convolution that has no activation in its place, and keeps the moments."""

    rows: int
    findings: Sequence[Finding]
    moments: jax.Array | None = None

    def __call__(self, *operands: jax.Array, **params: Any) -> jax.Array:
        with reporting(*self.findings):
            y, self.moments = JOINED.bind(*operands, reduction=Reduction(self.rows), **params)
        return y


def absorb(
    reduction: Reduction, options: Options, cotangent: jax.Array, known: Sequence[jax.Array]
) -> Sequence[jax.Array] | None:
    """For a norm whose first user is a convolution. That one's input gradient is then the last term
    of the cotangent, and nothing else uses it. Where it is still being traced, it is bound again
    with the reduction, and the first is never computed."""
    equation, other = equation_of(cotangent), []
    if equation is not None and equation.primitive is add_any_p:
        other, equation = equation.invars[:1], equation_of(equation.invars[1])
    if equation is None or equation.primitive not in (
        PRIMITIVES[Pass.FPROP],
        PRIMITIVES[Pass.DGRAD],
    ):
        return None
    if equation.params["options"] != options:
        return None
    findings, pass_ = current_findings(), pass_of(equation.primitive, equation.params)
    with as_if_traced_with(equation), reporting(*findings):
        operands = align_varying_axes(*equation.invars, *other, *known)
        return JOINED.bind(
            *operands, reduction=reduction, pass_=pass_, epilogue=None, **equation.params
        )
