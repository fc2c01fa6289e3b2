"""Recognises the activations of `jax.nn` in a jaxpr, by what they compute rather than by name.

A formula is a number, the name of an input, or a tuple of a primitive, its parameters and the
formulas of its operands. It leaves out shapes, so `vmap` and `shard_map` do not change it. None
stands for a value that depends on something else.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from .._activations import NAMES, SLOPES, Fusable, is_slope
from .graph import Graph, bind, opened

Formula = Any

_UNCHANGED = ("copy", "pvary", "reshard")
_CONSTANT = (*_UNCHANGED, "broadcast_in_dim", "convert_element_type")
_LONGEST = 10  # In equations. The tanh form of gelu takes eight.


def _rounded(number: Any, atom: Any) -> float:
    with np.errstate(over="ignore"):
        return float(np.asarray(number).astype(atom.aval.dtype))


def _read(atom: Any, known: dict[Var, Formula], graph: Graph) -> Formula:
    if isinstance(atom, Literal):
        aval: Any = atom.aval
        is_number = aval.shape == () and any(
            jnp.issubdtype(aval.dtype, kind) for kind in (jnp.floating, jnp.integer)
        )
        return _rounded(atom.val, atom) if is_number else None
    if atom not in known and (source := graph.producer(atom, *_CONSTANT)):
        number = _read(source.invars[0], known, graph)
        return _rounded(number, atom) if isinstance(number, float) else None
    return known.get(atom)


def _of_jaxpr(closed: Any, operands: Sequence[Formula], with_rules: bool) -> list[Formula]:
    jaxpr, _ = opened(closed)
    known, graph = dict(zip(jaxpr.invars, operands, strict=True)), Graph(jaxpr)
    for equation in jaxpr.eqns:
        if len(equation.outvars) == 1:
            known[equation.outvars[0]] = _of_equation(equation, known, graph, with_rules)
    return [_read(atom, known, graph) for atom in jaxpr.outvars]


def _of_equation(
    equation: JaxprEqn, known: dict[Var, Formula], graph: Graph, with_rules: bool
) -> Formula:
    name, operands = equation.primitive.name, [_read(a, known, graph) for a in equation.invars]
    if None in operands or equation.effects:
        return None
    if name == "jit":
        return _of_jaxpr(equation.params["jaxpr"], operands, with_rules)[0]
    if name == "custom_jvp_call":
        (value,) = _of_jaxpr(equation.params["call_jaxpr"], operands, False)
        return (name, value, _of_rule(equation, operands, value)) if with_rules else value
    if name in _CONSTANT and isinstance(operands[0], float):
        return _rounded(operands[0], equation.outvars[0])
    return operands[0] if name in _UNCHANGED else (name, repr(equation.params), *operands)


def _of_rule(equation: JaxprEqn, operands: list[Formula], value: Formula) -> Formula:
    """A relu with a derivative of the user's own is not `jax.nn.relu`."""
    aval: Any = equation.invars[0].aval
    kinds = (Fusable("relu"), Fusable("relu6"))
    if len(operands) > 1 or value not in (_of_activation(k, aval.dtype, False) for k in kinds):
        return None

    def tangent(z: jax.Array, dz: jax.Array) -> jax.Array:
        return jax.jvp(lambda z: bind(equation, [z])[0], (z,), (dz,))[1]

    try:
        rule = jax.make_jaxpr(tangent)(aval, aval)
    except Exception:  # Whatever a rule raises must wait until somebody differentiates.
        return None
    return _of_jaxpr(rule, [*operands, "dz"], False)[0]


@functools.lru_cache(256)
def _of_activation(activation: Fusable, dtype: np.dtype, with_rules: bool = True) -> Formula:
    jaxpr = jax.make_jaxpr(activation)(jax.ShapeDtypeStruct((2,), dtype))
    return _of_jaxpr(jaxpr, ["z"], with_rules)[0]


def _numbers(formula: Formula) -> Iterator[float]:
    if isinstance(formula, tuple):
        for part in formula:
            yield from _numbers(part)
    elif is_slope(formula):
        yield formula


def _identify(formula: Formula, dtype: np.dtype) -> Fusable | None:
    slopes = set(_numbers(formula))
    every = (Fusable(name, s) for name in NAMES for s in (slopes if name in SLOPES else [0.0]))
    return next((known for known in every if _of_activation(known, dtype) == formula), None)


def find_activation(graph: Graph, z: Var) -> tuple[Fusable, list[int]] | None:
    """The activation that is all that uses `z`, and its equations, the last of which ends it."""
    known: dict[Var, Formula] = {z: "z"}
    taken: list[int] = []
    waiting = set(graph.users[z])
    while waiting and len(taken) < _LONGEST and (index := min(waiting)) < len(graph.equations):
        equation = graph.equations[index]
        if len(equation.outvars) != 1:
            break
        (result,) = equation.outvars
        known[result] = _of_equation(equation, known, graph, True)
        if known[result] is None:
            break
        taken.append(index)
        waiting.remove(index)
        if not waiting and result.aval == z.aval:
            activation = _identify(known[result], z.aval.dtype)  # type: ignore[attr-defined]
            if activation is not None:
                return activation, taken
        if not graph.users[result]:
            break
        waiting.update(graph.users[result])
    return None
