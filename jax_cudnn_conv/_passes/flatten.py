"""From a jaxpr to a graph, with its calls opened and with what computes nothing left out."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from .._runtime.jax_private import body_of_plain_call, has_own_context, opened
from .._runtime.marks import Mark, mark_of, options_of
from .._runtime.options import Options
from .graph import INPUT, Graph, Node, Origin

_IDENTITIES = ("stop_gradient", "name", "copy", "pvary")


def _is_known(aval: Any) -> bool:
    return (
        isinstance(aval, jax.core.ShapedArray)
        and isinstance(aval.dtype, np.dtype)
        and all(isinstance(size, int) and size > 0 for size in aval.shape)
        and not (aval.sharding.spec.unreduced or aval.sharding.spec.reduced)
        and aval.memory_space is jax.memory.Space.Device
    )


class _Flattening:
    def __init__(self, is_exported: bool) -> None:
        self.graph, self._count, self._is_exported = Graph(), 0, is_exported
        self._known: dict[Any, bool] = {}

    def _is_open(self, equation: JaxprEqn) -> bool:
        for atom in (*equation.invars, *equation.outvars):
            if (is_known := self._known.get(atom.aval)) is None:
                is_known = self._known[atom.aval] = _is_known(atom.aval)
            if not is_known:
                return False
        is_disabled = mark_of(equation) is Mark.DISABLED
        return not (equation.effects or is_disabled or has_own_context(equation))

    def _options(self, equation: JaxprEqn, outer: Options | None) -> Options | None:
        """An exported program comes to need this library only if its user has asked for that."""
        if (mark := mark_of(equation)) is None:
            return outer
        return outer if mark is Mark.INSTALLED and self._is_exported else options_of(equation)

    def _is_identity(self, equation: JaxprEqn) -> bool:
        name, params = equation.primitive.name, equation.params
        if name == "sharding_constraint":
            is_plain = params["layout"] is None and params["sharding"].memory_kind != "pinned_host"
            return is_plain and params["sharding"].num_devices == 1
        return name in _IDENTITIES and len(equation.invars) == 1

    def run(
        self,
        jaxpr: Jaxpr,
        given: Sequence[Node],
        calls: tuple[JaxprEqn, ...],
        outer: Options | None,
    ) -> list[Node]:
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))
        graph = self.graph

        def read(atom: Any) -> Node:
            return graph.literal(atom) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            options, is_open = self._options(equation, outer), self._is_open(equation)
            self._count += 1
            graph.origin = Origin(equation, calls, self._count, options, is_open)
            results = inputs = list(map(read, equation.invars))
            if (body := body_of_plain_call(equation)) is not None:
                inner, constants = opened(body)
                pairs = zip(constants, inner.constvars, strict=True)
                held = [graph.literal(Literal(value, var.aval)) for value, var in pairs]
                results = self.run(inner, [*held, *inputs], (*calls, equation), options)
            elif not (is_open and self._is_identity(equation)):
                types: Any = [var.aval for var in equation.outvars]
                has_several = equation.primitive.multiple_results
                type_ = types if has_several else types[0]
                node = Node(equation.primitive, (), type_, equation.params, graph.origin)
                node.is_original = True
                node = graph.copy(node, inputs)
                results = graph.results(node) if has_several else [node]
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))


def flatten(jaxpr: Jaxpr, is_exported: bool = False) -> Graph:
    flattening = _Flattening(is_exported)
    graph = flattening.graph
    inputs = [
        graph.add(Node(INPUT, (), var.aval, {"var": var}, None), may_merge=False)
        for var in (*jaxpr.constvars, *jaxpr.invars)
    ]
    graph.outputs = flattening.run(jaxpr, inputs, (), None)
    return graph
