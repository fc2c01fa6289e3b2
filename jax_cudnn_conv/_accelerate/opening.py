"""Lays the equations of small `jit`s out among their caller's, so that patterns reach across.

JAX wraps most of `jax.numpy` in a `jit`, and people wrap their layers.
"""

import os
import weakref
from collections.abc import Iterator
from typing import Any

import jax
from jax import lax
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Var

from .._runtime.jax_private import is_plain_call
from .graph import Graph, opened

_MOST_EQUATIONS = 200  # Calls that share a jaxpr at many levels would multiply without end.
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep

_lengths: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def is_jaxs_own(jaxpr: Any) -> bool:
    return (opened(jaxpr)[0].debug_info.func_filename or "").startswith(_JAX_FOLDER)


def _length(equation: JaxprEqn) -> int:
    """How many equations it opens into, or 0 if it stays as it is."""
    if equation.primitive.name != "jit" or not is_plain_call(equation):
        return 0
    jaxpr, _ = opened(equation.params["jaxpr"])
    if jaxpr not in _lengths:
        made = {var for inner in jaxpr.eqns for var in inner.outvars}
        # Each result then takes the caller's variable for it.
        results = [atom for atom in jaxpr.outvars if isinstance(atom, Var)]
        length = sum(_length(inner) or 1 for inner in jaxpr.eqns)
        _lengths[jaxpr] = length * (len(made.intersection(results)) == len(results))
    return _lengths[jaxpr] * (_lengths[jaxpr] <= _MOST_EQUATIONS)


def _open(call: JaxprEqn, constants: dict[Var, Any]) -> Iterator[JaxprEqn]:
    if not _length(call):
        yield call
        return
    jaxpr, values = opened(call.params["jaxpr"])
    names: dict[Any, Any] = dict(zip(jaxpr.invars, call.invars, strict=True))
    for result, outer in zip(jaxpr.outvars, call.outvars, strict=True):
        if not isinstance(result, Var):
            yield call.replace(primitive=lax.copy_p, params={}, invars=[result], outvars=[outer])
        elif not isinstance(outer, DropVar):
            names[result] = outer
    for var, value in zip(jaxpr.constvars, values, strict=True):
        constants[names.setdefault(var, Var(var.aval))] = value
    keeps_line = not is_jaxs_own(jaxpr)
    for inner in jaxpr.eqns:
        source = (inner if keeps_line else call).source_info.replace(
            name_stack=call.source_info.name_stack + inner.source_info.name_stack
        )
        renamed = inner.replace(
            invars=[names[atom] if isinstance(atom, Var) else atom for atom in inner.invars],
            outvars=[names.setdefault(var, Var(var.aval)) for var in inner.outvars],
            source_info=source,
        )
        yield from _open(renamed, constants)


def open_calls(jaxpr: Jaxpr) -> Graph:
    # These options look at every result outside of a `jit`, and `jnp.var` has a NaN inside its own.
    if jax.debug_nans.value or jax.debug_infs.value:
        return Graph(jaxpr.eqns, jaxpr.outvars)
    equations: list[JaxprEqn] = []
    calls: dict[int, JaxprEqn] = {}
    constants: dict[Var, Any] = {}
    for outer in jaxpr.eqns:
        for inner in _open(outer, constants):
            if inner is not outer:
                calls[len(equations)] = outer
            equations.append(inner)
    graph = Graph(equations, jaxpr.outvars)
    graph.calls, graph.constants = calls, constants
    return graph
