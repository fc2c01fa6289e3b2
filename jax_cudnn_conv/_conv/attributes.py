"""A native plan as the attributes of a custom call. ffi/conv/problem.cc reads them."""

from .._runtime import custom_call
from . import kernels
from .plan import NativePlan

TARGET = "jax_cudnn_conv"


def attributes(plan: NativePlan) -> custom_call.Attributes:
    call = plan.call
    return {
        **kernels.describe(call.pass_, plan.rewrite.inner, plan.operand_dtype, plan.result_dtype),
        **custom_call.policy(call.options, plan.engines.engine, plan.workspace.each),
        "outputs_last": int(plan.outputs_last),
        "members": plan.rewrite.stack,
        "lanes": plan.workspace.lanes,
        **dict(plan.region),
        **plan.pieces.attributes(call.pass_),
    }
