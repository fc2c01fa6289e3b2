"""Says where the sums of a norm are taken, from the plans that the lowering runs."""

from typing import Any

from ..._norm import handler, joined
from ..._norm.primitives import GRADIENT_SUMS, MOMENTS
from ..._sharding.mode import mode_by_types


def where_summed(equation: Any) -> str:
    """Empty for an equation that takes no sums."""
    if equation.primitive not in (MOMENTS, GRADIENT_SUMS, joined.JOINED):
        return ""
    reduction, avals = equation.params["reduction"], [atom.aval for atom in equation.invars]
    sums = "its backward sums" if reduction.known else "its moments"
    mode, values = mode_by_types(*avals), avals[0]
    why = ""
    if equation.primitive is joined.JOINED:
        if not isinstance(plan := joined.plan_of(avals, mode, **equation.params), str):
            return f"{sums} in the call of the {plan.call.pass_}"
        values, why = equation.outvars[0].aval, f", as {plan}"
    x = avals[-reduction.known] if reduction.known else values
    if obstacle := handler.obstacle(reduction, values, x, equation.params["options"], mode):
        return f"{sums} by XLA, as {obstacle}"
    return f"{sums} in a kernel of their own{why}"
