"""Runs a function in float32 at the highest precision, whatever dtypes it asks for inside.

On request, its products round as they do in mixed precision.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxprs_in_params

from ..._conv.primitives import is_convolution
from ..._conv.problem import is_default
from ..._runtime.jax_private import opened
from ..._runtime.x64 import x64_for

_FLOAT32 = np.dtype(np.float32)
# The function has been differentiated already, so a call means no more than its body.
_CALLS = ("jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
_LOOPS_AND_BRANCHES = ("scan", "while", "cond")
_READ_BITS = ("bitcast_convert_type", "ffi_call", "pure_callback", "io_callback")


def _is_narrow(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.name in ("bfloat16", "float16")


def _widen(value: Any) -> Any:
    is_array = isinstance(aval := jax.typeof(value), jax.core.ShapedArray)
    return jnp.asarray(value, _FLOAT32) if is_array and _is_narrow(aval.dtype) else value


def _as_declared(values: Sequence[Any], atoms: Sequence[Any]) -> list[Any]:
    return [
        jnp.asarray(value, atom.aval.dtype)
        if isinstance(atom.aval, jax.core.ShapedArray) and _is_narrow(atom.aval.dtype)
        else value
        for value, atom in zip(values, atoms, strict=True)
    ]


def _wide_inside(value: Any, rounding: str | None) -> Any:
    """A parameter whose jaxprs keep their types, and so round only what leaves them."""
    if isinstance(value, tuple) and any(isinstance(part, ClosedJaxpr) for part in value):
        return tuple(_wide_inside(part, rounding) for part in value)
    if not isinstance(value, ClosedJaxpr):
        return value
    jaxpr, _ = opened(value)
    inside = jax.make_jaxpr(lambda *xs: _as_declared(_evaluate(value, xs, rounding), jaxpr.outvars))
    return inside(*(var.aval for var in jaxpr.invars))


def _bind(equation: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    primitive = equation.primitive
    result = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))
    return list(result) if primitive.multiple_results else [result]


def _rounded(values: Sequence[Any], dtype: str) -> list[Any]:
    info = jnp.finfo(dtype)
    return [
        lax.reduce_precision(v, info.nexp, info.nmant) if v.dtype == _FLOAT32 else v for v in values
    ]


def _product(
    equation: JaxprEqn, operands: Sequence[Any], rounding: str | None, **changes: Any
) -> list[Any]:
    problem, highest = equation.params.get("problem"), (lax.Precision.HIGHEST,) * 2
    precision = problem.precision if problem else equation.params["precision"]
    if rounding and is_default(precision):
        return _rounded(_bind(equation, _rounded(operands, rounding), **changes), rounding)
    if problem:
        changes["problem"] = dataclasses.replace(problem, precision=highest)
    else:
        changes["precision"] = highest
    return _bind(equation, operands, **changes)


def _run(equation: JaxprEqn, operands: Sequence[Any], rounding: str | None) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    if name in _CALLS:
        return _evaluate(
            params["call_jaxpr" if "call_jaxpr" in params else "jaxpr"], operands, rounding
        )
    if name in _LOOPS_AND_BRANCHES:
        changes = {key: _wide_inside(value, rounding) for key, value in params.items()}
        return _bind(equation, _as_declared(operands, equation.invars), **changes)
    uses_references = any(
        not isinstance(atom.aval, jax.core.ShapedArray)
        for atom in (*equation.invars, *equation.outvars)
    )
    if name in _READ_BITS or uses_references or any(True for _ in jaxprs_in_params(params)):
        return _bind(equation, _as_declared(operands, equation.invars))
    if name == "reduce_precision":  # `jax.checkpoint` rounds what it saves.
        return list(operands)
    changes = {key: _FLOAT32 for key, value in params.items() if _is_narrow(value)}
    if name == "dot_general" or is_convolution(equation.primitive):
        return _product(equation, operands, rounding, **changes)
    return _bind(equation, operands, **changes)


def _evaluate(closed: Any, operands: Sequence[Any], rounding: str | None) -> list[Any]:
    jaxpr, constants = opened(closed)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *operands), strict=True))

    def read(atom: Any) -> Any:
        return _widen(atom.val if isinstance(atom, Literal) else values[atom])

    for equation in jaxpr.eqns:
        with (
            equation.ctx.manager,
            x64_for(*(a.aval for a in (*equation.invars, *equation.outvars))),
        ):
            results = _run(equation, list(map(read, equation.invars)), rounding)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def widened(
    function: Callable[..., list[jax.Array]], rounding: str | None = None
) -> Callable[..., list[jax.Array]]:
    """Casting its arguments would not do, as a model casts them to its own dtype."""
    return lambda *arrays: _evaluate(jax.make_jaxpr(function)(*arrays), arrays, rounding)
