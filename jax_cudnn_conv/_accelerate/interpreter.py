"""Runs a jaxpr with its convolutions rerouted, also those in the jaxprs that it calls."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from .._fusion.primitive import is_convolution
from .._fusion.remat import AsForLax, convs_saveable
from .._runtime.jax_private import COMPILER_OPTIONS, is_of_current_trace, mark_compiler_options
from .._runtime.marks import mark_of
from .._runtime.options import Options, current_options, options_of, using
from .._runtime.x64 import x64_for
from .derivatives import rerouted_backward, with_custom_jvp, with_custom_vjp
from .graph import Graph, bind, opened
from .joining import find_matches
from .matches import run_steps, schedule
from .norms.restating import restate_norms
from .opening import is_jaxs_own, open_calls

_CHECKPOINTS = ("remat2", "checkpoint")
# The primitives whose jaxprs can be traced again from outside. A Pallas kernel's, say, cannot.
_CALLS = {
    *("jit", "scan", "while", "cond", *_CHECKPOINTS, "closed_call", "call", "eval_jaxpr"),
    *("custom_linear_solve", "linear_call", "custom_vmap_call"),
}
_CUSTOM = {"custom_jvp_call": with_custom_jvp, "custom_vjp_call": with_custom_vjp}

# JAX's own caches go by a jaxpr's identity, so one jaxpr must always become the same one.
_retraced: weakref.WeakKeyDictionary[Any, dict["_Interpreter", Any]] = weakref.WeakKeyDictionary()
# Many calls may share one jaxpr, at each of many levels.
_changing: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def _may_change(equation: JaxprEqn) -> bool:
    """Whether a pattern may be found in what it calls."""
    name, params = equation.primitive.name, equation.params
    # A custom rule is not traced yet. JAX's own convolve only where their functions do.
    if name == "custom_lin" or (name in _CUSTOM and not is_jaxs_own(params["call_jaxpr"])):
        return True
    for jaxpr in jaxprs_in_params(params):
        if jaxpr not in _changing:
            _changing[jaxpr] = any(
                is_convolution(inner.primitive) or _may_change(inner) for inner in jaxpr.eqns
            ) or any(find(open_calls(jaxpr), Options()) for find in (find_matches, restate_norms))
        if _changing[jaxpr]:
            return True
    return False


def _as_array(value: Any) -> Any:
    """A jaxpr keeps a constant as a number or in NumPy, where the function had made an array."""
    with x64_for(value):
        return value if isinstance(value, jax.Array | jax.Ref) else jax.device_put(value)


def _without_constants(closed: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """A checkpoint's jaxpr may have none, and those of a `jit` in it come out when that is opened.
    They become its first operands."""
    jaxpr, constants = opened(closed)
    if not constants:
        return jaxpr, ()
    avals = ([var.aval for var in group] for group in (jaxpr.constvars, jaxpr.invars))
    hoisted = jax.make_jaxpr(lambda own, given: jax.core.eval_jaxpr(jaxpr, own, *given))(*avals)
    return opened(hoisted)[0], constants


def call(function: Callable[[], Any], restates_norms: bool = True) -> Any:
    """`function` closes over its inputs, and may return any pytree."""
    structure: list[Any] = []

    def traced() -> list[Any]:
        mark_compiler_options()
        leaves, tree = jax.tree.flatten(function())
        structure[:] = tree, [None if is_of_current_trace(x) else x for x in leaves]
        return list(filter(is_of_current_trace, leaves))

    jaxpr = jax.make_jaxpr(traced)()
    results = map(_as_array, _Interpreter(current_options(), restates_norms).evaluate(jaxpr))
    tree, leaves = structure
    return tree.unflatten(next(results) if leaf is None else leaf for leaf in leaves)


@dataclasses.dataclass(frozen=True)
class _Interpreter:
    options: Options  # Of the equations that were not traced in an `options` block.
    # A JVP rule gets transposed. Its tangents can look like a norm, but the affine map has no
    # transpose in its coefficients.
    restates_norms: bool

    def evaluate(self, closed: Any, *operands: Any, is_called: bool = False) -> list[Any]:
        closed, graph = self._with_norms_restated(closed)

        def run(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
            own = _Interpreter(options_of(equation, self.options), self.restates_norms)
            return own._run(equation, operands)

        steps = schedule(graph, find_matches(graph, self.options, is_called))
        return run_steps(closed, graph, steps, run, *operands)

    def _with_norms_restated(self, closed: Any) -> tuple[Any, Graph]:
        """A jaxpr of its own, in which convolutions can then find the norms as neighbours."""
        graph = open_calls(opened(closed)[0])
        if not self.restates_norms or not (norms := restate_norms(graph, self.options)):
            return closed, graph

        def restated(*operands: Any) -> list[Any]:
            results = run_steps(closed, graph, schedule(graph, norms), bind, *operands)
            norms.clear()  # They hold tracers, which must not outlive this trace.
            return results

        closed = jax.make_jaxpr(restated)(*(var.aval for var in opened(closed)[0].invars))
        return closed, open_calls(opened(closed)[0])

    def _run(self, equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        changes: dict[str, Any] = {}
        if name == "jit" and (chosen := mark_of(equation, COMPILER_OPTIONS, ())):
            changes[COMPILER_OPTIONS] = chosen
        if name == "custom_lin":
            changes["bwd"] = rerouted_backward(params["bwd"], self._reroute)
        if name not in (*_CALLS, *_CUSTOM, "shard_map") or not _may_change(equation):
            return bind(equation, operands, **changes)
        if name in _CUSTOM:
            body = self._function(params["call_jaxpr"])
            rules = _Interpreter(self.options, self.restates_norms and name != "custom_jvp_call")
            return _CUSTOM[name](equation, body, rules._reroute)(*operands)
        if name == "shard_map":
            body = self._function(params["jaxpr"])
            return jax.shard_map(
                body, mesh=params["mesh"], axis_names=params["newly_manual_axes"],
                in_specs=params["in_specs"], out_specs=list(params["out_specs"]),
                check_vma=params["check_vma"],
            )(*operands)  # fmt: skip
        changes = {key: self._retrace(value) for key, value in params.items()} | changes
        if params.get("policy") not in (None, convs_saveable):
            changes["policy"] = AsForLax(params["policy"])
        if name in _CHECKPOINTS:
            changes["jaxpr"], constants = _without_constants(self._closed(params["jaxpr"]))
            operands = [*constants, *operands]
            if isinstance(params["prevent_cse"], tuple):
                changes["prevent_cse"] = (False,) * len(constants) + params["prevent_cse"]
        return bind(equation, operands, **changes)

    def _reroute(self, function: Callable[[], Any]) -> Any:
        with using(self.options):
            return call(function, self.restates_norms)

    def _function(self, jaxpr: Any) -> Callable[..., list[Any]]:
        def accelerated(*operands: Any) -> list[Any]:
            return self.evaluate(jaxpr, *operands, is_called=True)

        return accelerated

    def _retrace(self, value: Any) -> Any:
        """A parameter, with every jaxpr in it replaced."""
        if isinstance(value, tuple) and any(isinstance(v, ClosedJaxpr | Jaxpr) for v in value):
            return getattr(value, "_make", tuple)(map(self._retrace, value))
        if not isinstance(value, ClosedJaxpr | Jaxpr):
            return value
        closed = self._closed(value)
        return closed if isinstance(value, ClosedJaxpr) else closed.jaxpr

    def _closed(self, jaxpr: Any) -> Any:
        versions = _retraced.setdefault(jaxpr, {})
        if self not in versions:
            avals = [var.aval for var in opened(jaxpr)[0].invars]
            versions[self] = jax.make_jaxpr(self._function(jaxpr))(*avals)
        return versions[self]
