"""Runs a jaxpr with its convolutions rerouted, also those in the jaxprs that it calls."""

import dataclasses
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from .._fused import is_convolution
from .._options import Options
from .._remat import AsForLax, convs_saveable
from .chains import find_chains
from .derivatives import with_custom_jvp, with_custom_vjp
from .graph import Graph, bind, context_of, opened

# The primitives whose jaxprs can be traced again from outside. A Pallas kernel's, say, cannot.
_CALLS = {
    *("jit", "scan", "while", "cond", "remat2", "checkpoint", "closed_call", "call", "eval_jaxpr"),
    *("custom_linear_solve", "linear_call", "custom_vmap_call"),
}
_CUSTOM = {"custom_jvp_call": with_custom_jvp, "custom_vjp_call": with_custom_vjp}
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep

# JAX's own caches go by a jaxpr's identity, so one jaxpr must always become the same one.
_retraced: weakref.WeakKeyDictionary[Any, dict[Options, Any]] = weakref.WeakKeyDictionary()


def _may_convolve(equation: JaxprEqn) -> bool:
    primitive, params = equation.primitive, equation.params
    if is_convolution(primitive):
        return True
    # A custom rule is not traced yet. JAX's own convolve only where their functions do.
    if primitive.name in _CUSTOM:
        source = opened(params["call_jaxpr"])[0].debug_info.func_filename
        if not (source or "").startswith(_JAX_FOLDER):
            return True
    return any(_may_convolve(inner) for jaxpr in jaxprs_in_params(params) for inner in jaxpr.eqns)


@dataclasses.dataclass(frozen=True)
class Interpreter:
    options: Options

    def call(self, function: Callable[[], Any]) -> Any:
        """`function` closes over its inputs, and may return any pytree."""
        structure: list[Any] = []

        def traced() -> list[Any]:
            leaves, tree = jax.tree.flatten(function())
            structure[:] = tree, [None if isinstance(x, jax.core.Tracer) else x for x in leaves]
            return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

        results = iter(self._evaluate(jax.make_jaxpr(traced)()))
        tree, leaves = structure
        return tree.unflatten(next(results) if leaf is None else leaf for leaf in leaves)

    def _evaluate(self, closed: Any, *operands: Any) -> list[Any]:
        jaxpr, constants = opened(closed)
        graph = Graph(jaxpr)
        chains = {chain.indices[-1]: chain for chain in find_chains(graph, self.options)}
        folded = {index for chain in chains.values() for index in chain.indices[:-1]}
        steps = [
            (index, chains[index].inputs if index in chains else equation.invars)
            for index, equation in enumerate(jaxpr.eqns)
            if index not in folded
        ]
        reads = [*steps, (len(jaxpr.eqns), jaxpr.outvars)]
        last_read = {a: index for index, atoms in reads for a in atoms if isinstance(a, Var)}
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *operands), strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for index, atoms in steps:
            equation, chain = jaxpr.eqns[index], chains.get(index)
            with context_of(jaxpr.eqns[chain.indices[0]] if chain else equation):
                results = [chain.run(read)] if chain else self._run(equation, [*map(read, atoms)])
            values.update(zip(equation.outvars, results, strict=True))
            # Outside of jit these are real arrays, which must not all stay alive.
            for atom in atoms:
                if isinstance(atom, Var) and last_read[atom] == index:
                    values.pop(atom, None)
        return [read(atom) for atom in jaxpr.outvars]

    def _run(self, equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if name not in (*_CALLS, *_CUSTOM, "shard_map") or not _may_convolve(equation):
            return bind(equation, operands)
        if name in _CUSTOM:
            body = self._function(params["call_jaxpr"])
            return _CUSTOM[name](equation, body, self.call)(*operands)
        if name == "shard_map":
            body = self._function(params["jaxpr"])
            return jax.shard_map(
                body, mesh=params["mesh"], axis_names=params["newly_manual_axes"],
                in_specs=params["in_specs"], out_specs=list(params["out_specs"]),
                check_vma=params["check_vma"],
            )(*operands)  # fmt: skip
        changes = {key: self._retrace(value) for key, value in params.items()}
        if params.get("policy") not in (None, convs_saveable):
            changes["policy"] = AsForLax(params["policy"])
        return bind(equation, operands, **changes)

    def _function(self, jaxpr: Any) -> Callable[..., list[Any]]:
        def accelerated(*operands: Any) -> list[Any]:
            return self._evaluate(jaxpr, *operands)

        return accelerated

    def _retrace(self, value: Any) -> Any:
        """A parameter, with every jaxpr in it replaced."""
        if isinstance(value, tuple) and any(isinstance(v, ClosedJaxpr | Jaxpr) for v in value):
            return getattr(value, "_make", tuple)(map(self._retrace, value))
        if not isinstance(value, ClosedJaxpr | Jaxpr):
            return value
        versions = _retraced.setdefault(value, {})
        if self.options not in versions:
            avals = [var.aval for var in opened(value)[0].invars]
            closed = jax.make_jaxpr(self._function(value))(*avals)
            versions[self.options] = closed if isinstance(value, ClosedJaxpr) else closed.jaxpr
        return versions[self.options]
