"""The primitives fprop, dgrad and wgrad.

They are the three derivatives of one trilinear form (see `problem.py`), so each one's tangents and
transposes are again these three. That gives forward mode, reverse mode and every higher order.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._runtime.jax_private import (
    align_varying_axes,
    apply_primitive,
    bilinear_taylor_rule,
    check_for_nans,
)
from .._runtime.marks import marked
from .._runtime.options import Options, current_options
from .._runtime.x64 import x64_for
from .._sharding.explicit import reshard_like, with_automatic_axes
from .batching import Fold
from .call import Call
from .problem import Pass, Problem, Role
from .split import result_sharding

PRIMITIVES = {pass_: Primitive(f"cudnn_conv_{pass_}") for pass_ in Pass}


def bind(
    pass_: Pass,
    problem: Problem,
    dtype: np.dtype,
    options: Options | None = None,
    **tensors: jax.Array,
) -> jax.Array:
    """Computes one of x, w and y, in `dtype`, from the other two, which are given by name."""
    # Under shard_map this marks a replicated operand as varying. The mark's transpose is the psum
    # that its gradient needs.
    a, b = align_varying_axes(*(tensors[role] for role in pass_.operands))
    problem = problem.as_precise_as_xla(a.dtype)
    with marked():
        return PRIMITIVES[pass_].bind(
            a, b, problem=problem, dtype=np.dtype(dtype), options=options or current_options()
        )


def pass_of(primitive: Any) -> Pass | None:
    """The pass that it runs, if it is one of ours."""
    return next((pass_ for pass_, known in PRIMITIVES.items() if known is primitive), None)


def is_convolution(primitive: Any) -> bool:
    """Whether it is one of our passes, or lax's convolution."""
    return primitive is jax.lax.conv_general_dilated_p or pass_of(primitive) is not None


def _abstract_eval(
    pass_: Pass, a: Any, b: Any, *, problem: Problem, dtype: np.dtype, options: Options
) -> Any:
    expected = tuple(problem.shape(role) for role in pass_.operands)
    if (a.shape, b.shape) != expected or a.dtype != b.dtype:
        raise TypeError(f"{pass_} takes operands of one dtype and shapes {expected}, got {a}, {b}.")
    shape = problem.shape(pass_.result)
    sharding = result_sharding(pass_, problem, a, b)
    weak_type = a.weak_type and b.weak_type and dtype == a.dtype
    return a.update(shape=shape, dtype=dtype, weak_type=weak_type, sharding=sharding)


# The cotangent stands in for the result, and the pass that computes the unknown operand runs.
def _transpose(
    pass_: Pass,
    unknown: Role,
    cotangent: jax.Array,
    *operands: Any,
    problem: Problem,
    dtype: np.dtype,
    options: Options,
) -> jax.Array:
    tensors: dict[str, Any] = dict(zip(pass_.operands, operands, strict=True))
    aval = tensors.pop(unknown).aval
    with x64_for(cotangent, aval):
        tensors = {role: jax.lax.convert_element_type(t, dtype) for role, t in tensors.items()}
        tensors[pass_.result] = cotangent
        gradient = bind(Pass(unknown), problem, dtype, options, **tensors)
        return reshard_like(jax.lax.convert_element_type(gradient, aval.dtype), aval.to_ct_aval())


def _batch(
    pass_: Pass,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    problem: Problem,
    dtype: np.dtype,
    options: Options,
) -> tuple[jax.Array, int]:
    tensors: dict[str, jax.Array] = dict(zip(pass_.operands, operands, strict=True))
    mapped = {r: axis for r, axis in zip(pass_.operands, axes, strict=True) if axis is not None}
    fold = Fold(problem, pass_.result, {r: (tensors[r], axis) for r, axis in mapped.items()})
    for role, axis in mapped.items():
        tensors[role] = fold.merge(role, tensors[role], axis)
    return fold.split(pass_.result, bind(pass_, fold.problem, dtype, options, **tensors))


def _lower(pass_: Pass, ctx: Any, *operands: Any, **params: Any) -> Any:
    """Lowers a pass through lax. In a program for CUDA, `_passes` has taken those that the handler
    can run."""
    call = Call(pass_, operand_dtype=ctx.avals_in[0].dtype, **params)
    run = with_automatic_axes(call.run_in_xla, ctx.avals_out[0])
    with x64_for(*ctx.avals_in, *ctx.avals_out):
        return mlir.lower_fun(run, multiple_results=False)(ctx, *operands)


def _register(pass_: Pass, primitive: Primitive) -> None:
    primitive.def_impl(partial(apply_primitive, primitive))
    primitive.def_abstract_eval(partial(_abstract_eval, pass_))
    ad.defbilinear(primitive, *(partial(_transpose, pass_, role) for role in pass_.operands))
    batching.primitive_batchers[primitive] = partial(_batch, pass_)
    mlir.register_lowering(primitive, partial(_lower, pass_))
    jet.jet_rules[primitive] = partial(bilinear_taylor_rule, primitive)  # type: ignore[assignment]
    check_for_nans(primitive)


for _pass, _primitive in PRIMITIVES.items():
    _register(_pass, _primitive)
