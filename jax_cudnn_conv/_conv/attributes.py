"""A native plan as the attributes of a custom call. ffi/conv/problem.cc reads them."""

from .._runtime import custom_call
from . import kernels
from .plan import NativePlan
from .problem import Pass

TARGET = "jax_cudnn_conv"


def rename(engine: str, old: Pass, new: Pass) -> str:
    """Users know an engine by their own pass, which a rewrite may have turned into another."""
    return engine.replace(f"{old}/", f"{new}/", 1)


def _engine(plan: NativePlan) -> str:
    """A name binds only the pass that it starts with."""
    engine, outer = plan.call.options.engine, plan.call.pass_
    named_pass, slash, _ = engine.partition("/")
    return rename(engine, outer, plan.pass_) if not slash or named_pass == str(outer) else "auto"


def attributes(plan: NativePlan) -> custom_call.Attributes:
    call = plan.call
    return {
        **kernels.describe(plan.pass_, plan.rewrite.inner, plan.operand_dtype, plan.result_dtype),
        **(
            call.epilogue.attributes(call.problem.batch)
            if call.epilogue and plan.takes_epilogue
            else {}
        ),
        **custom_call.policy(call.options, _engine(plan), plan.workspace.each),
        "outputs_last": int(plan.outputs_last),
        "members": plan.rewrite.stack,
        "lanes": plan.workspace.lanes,
        **dict(plan.reduction),
    }
