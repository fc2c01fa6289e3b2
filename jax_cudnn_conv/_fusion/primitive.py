"""The primitive for fprop or dgrad together with an epilogue.

Its operands are the pass's two, and then the epilogue's terms, of which there is always a bias. Its
rules are made of the three passes and itself, so they hold to any order.
"""

import dataclasses
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from .._conv import lowering
from .._conv.batching import Fold
from .._conv.call import Term
from .._conv.plan import NATIVE_DTYPES
from .._conv.primitives import PRIMITIVES, bind, transpose
from .._conv.problem import Pass, Problem
from .._runtime.jax_private import align_varying_axes, apply_primitive
from .._runtime.options import Options
from .._runtime.slices import steady
from .._runtime.x64 import x64_for
from .._sharding.explicit import cuts_of, fits, reshard_like
from .activations import Fusable
from .bias import spread_bias
from .epilogue import Epilogue, Form, cast, named, widest
from .reasons import noting

FUSED = Primitive("cudnn_conv_fused")
# The primitives that run a convolution and more. They have `FUSED`'s parameters among theirs.
CARRIERS = {FUSED}


def _obstacle(
    pass_: Pass,
    problem: Problem,
    dtype: np.dtype,
    options: Options,
    epilogue: Epilogue,
    pair: Sequence[jax.Array],
) -> str:
    """But for the option, these are where the result's type would follow from JAX's rules for each
    step."""
    avals = [jax.typeof(array) for array in (*pair, *epilogue.arrays.values())]
    cuts = cuts_of(
        PRIMITIVES[pass_].abstract_eval(*avals[:2], problem=problem, dtype=dtype, options=options)[
            0
        ]
    )
    terms = zip(epilogue.form(dtype).terms, avals[2:], strict=True)
    if not options.fusion:
        return "the option fusion is off"
    if dtype.name not in NATIVE_DTYPES:
        return f"nothing joins a convolution in {dtype}"
    if any(aval.weak_type for aval in avals):
        return "an operand is weakly typed; give it a dtype"
    if not all(fits(aval, term.axes(cuts)) for term, aval in terms):
        return "the bias or the residual is sharded otherwise than the result"
    return ""


def bind_fused(
    pass_: Pass,
    problem: Problem,
    dtype: np.dtype,
    options: Options,
    epilogue: Epilogue,
    **tensors: jax.Array,
) -> jax.Array:
    """`bind`, and then the epilogue."""
    pair, dtype = [tensors[role] for role in pass_.operands], np.dtype(dtype)
    problem = problem.as_precise_as_xla(pair[0].dtype)
    joins = bool(epilogue or epilogue.carrier)
    obstacle = _obstacle(pass_, problem, dtype, options, epilogue, pair) if joins else ""
    with noting(pass_, [obstacle] if obstacle else epilogue.left_out, epilogue.taken):
        if obstacle or not (epilogue or epilogue.carrier):
            return epilogue.apply(bind(pass_, problem, dtype, options, **tensors))
        if epilogue and epilogue.bias is None:
            zeros = jnp.zeros(problem.shape(pass_.result)[-1], dtype)
            epilogue = dataclasses.replace(epilogue, bias=zeros)
        return (epilogue.carrier or FUSED.bind)(
            *align_varying_axes(*steady(*pair, *epilogue.arrays.values())),
            pass_=pass_, problem=problem, dtype=dtype, options=options,
            epilogue=epilogue.form(dtype) if epilogue else None,
        )  # fmt: skip


def pass_of(primitive: Primitive, params: dict[str, Any]) -> Pass | None:
    """The pass that an equation runs, if it is one of ours."""
    if primitive in CARRIERS:
        return params["pass_"]
    return next((pass_ for pass_, known in PRIMITIVES.items() if known is primitive), None)


def is_convolution(primitive: Primitive) -> bool:
    """Ours or lax's."""
    return primitive in (jax.lax.conv_general_dilated_p, *CARRIERS, *PRIMITIVES.values())


def unfused(*operands: jax.Array, pass_: Pass, epilogue: Form, **params: Any) -> jax.Array:
    """The primitive's meaning."""
    return epilogue.fill(operands[2:]).apply(PRIMITIVES[pass_].bind(*operands[:2], **params))


def _fused_abstract_eval(
    a: Any, b: Any, *terms: Any, pass_: Pass, epilogue: Form, **params: Any
) -> Any:
    result = PRIMITIVES[pass_].abstract_eval(a, b, **params)[0]
    expected = [(tuple(term.axes(result.shape)), term.dtype) for term in epilogue.terms]
    if [(term.shape, term.dtype) for term in terms] != expected:
        raise TypeError(f"the {epilogue} of {result} cannot have the operands {terms}.")
    return result.update(dtype=epilogue.dtype)


def _fused_jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    pass_: Pass,
    epilogue: Form,
    **params: Any,
) -> tuple[jax.Array, jax.Array]:
    activation, inside, reasons = epilogue.activation, epilogue, None
    wide = widest(params["dtype"], *(term.dtype for term in epilogue.terms))
    if not activation.is_piecewise_linear:  # Its slope would show the result's rounding.
        inside = dataclasses.replace(inside, dtype=wide)
    if not activation.derives_from_result:
        inside = dataclasses.replace(inside, activation=Fusable(), dtype=wide)
        written = "" if not activation.spelling else ", written otherwise than in jax.nn,"
        reasons = [f"the gradient of {activation}{written} needs its input, which must be stored"]
    with noting(pass_, reasons):
        y = named(FUSED.bind(*primals, pass_=pass_, epilogue=inside, **params), epilogue.names)
    convolve, (a, b, *_) = partial(PRIMITIVES[pass_].bind, **params), primals

    def spread(term: Term, tangent: jax.Array) -> jax.Array:
        return tangent if term.is_whole else spread_bias(tangent, jax.typeof(y))

    effects = [lambda da: convolve(da, b), lambda db: convolve(a, db)]
    effects += [partial(spread, term) for term in epilogue.terms]
    parts = (
        cast(f(t), wide)
        for f, t in zip(effects, tangents, strict=True)
        if not isinstance(t, ad.Zero)
    )
    with x64_for(y):
        dz = reshard_like(reduce(operator.add, parts), jax.typeof(y))
        if activation.derives_from_result:
            dy = activation.tangent(cast(y, wide), dz)
        else:
            y, dy = activation.jvp(y, dz)
        return cast(y, epilogue.dtype), cast(dy, epilogue.dtype)


# Without an activation it is a sum of terms, each of which is linear in its own operand.
def _fused_transpose(
    cotangent: Any, *operands: Any, pass_: Pass, epilogue: Form, **params: Any
) -> list[Any]:
    if epilogue.activation:
        raise TypeError(f"a convolution followed by {epilogue.activation} is not linear.")

    def of_factor(role: Any, _: Any) -> jax.Array:
        return transpose(pass_, role, cast(cotangent, params["dtype"]), *operands[:2], **params)

    def of_term(term: Term, operand: Any) -> jax.Array:
        gradient = cast(cotangent, term.dtype)
        if not term.is_whole:
            gradient = jax.lax.reduce_sum(
                gradient, tuple(range(term.by_example, gradient.ndim - 1))
            )
        return reshard_like(gradient, operand.aval.to_ct_aval())

    rules = [partial(of_factor, role) for role in pass_.operands]
    rules += [partial(of_term, term) for term in epilogue.terms]
    return [
        rule(operand)
        if ad.is_undefined_primal(operand) and not isinstance(cotangent, ad.Zero)
        else None
        for rule, operand in zip(rules, operands, strict=True)
    ]


def _fused_batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int]:
    pass_, problem, form = params["pass_"], params["problem"], params["epilogue"]
    (bias, *others), (*pair, shift), rest = form.terms, operands[:3], operands[3:]
    roles = (*pass_.operands, *[pass_.result] * len(rest))
    mapped = list(zip(roles, (*pair, *rest), (*axes[:2], *axes[3:]), strict=True))
    if all((axis is not None) == (role != "w") for role, _, axis in mapped):
        arrays = {role: (array, axis) for role, array, axis in mapped if axis is not None}
        fold = Fold(problem, pass_.result, arrays)
        merged = [a if axis is None else fold.merge(role, a, axis) for role, a, axis in mapped]
        if bias.by_example or axes[2] is not None:
            shift = fold.merge_rows(shift, axes[2])
            form = dataclasses.replace(form, terms=(bias._replace(by_example=True), *others))
        changes = {"problem": fold.problem, "epilogue": form}
        y = FUSED.bind(*merged[:2], shift, *merged[2:], **params | changes)
        return fold.split(pass_.result, y)

    # Other mapped axes end up among the channels. XLA fuses the epilogue with their transposes.
    reason = f"{form}: a vmap maps the weights, or only one of the input and the residual"
    with x64_for(*operands), noting(pass_, [reason]):
        return jax.vmap(partial(unfused, **params), tuple(axes))(*operands), 0


FUSED.def_impl(partial(apply_primitive, FUSED))
FUSED.def_abstract_eval(_fused_abstract_eval)
ad.primitive_jvps[FUSED] = _fused_jvp
ad.primitive_transposes[FUSED] = _fused_transpose
batching.primitive_batchers[FUSED] = _fused_batch
lowering.register(FUSED)
