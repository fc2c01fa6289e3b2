"""Raises the convolutions of a jaxpr to our own, and then joins their neighbours to them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from jax import lax
from jax.extend.core import JaxprEqn, Primitive, Var

from .._conv.plan import NATIVE_DTYPES
from .._fusion.primitive import is_convolution
from .._norm.primitives import MOMENTS
from .._runtime.options import Options, options_of
from .chain import Chain, Source
from .graph import Graph
from .matches import Match
from .patterns import NEIGHBOURS, PREDECESSORS, RAISED, REPLACED
from .patterns.norm import with_moments

_Found = TypeVar("_Found")


def _start(
    graph: Graph,
    options: Options,
    patterns: Mapping[Primitive, Callable[[Graph, int, Options], _Found | None]],
) -> Iterator[_Found]:
    for index, equation in enumerate(graph.equations):
        pattern = patterns.get(equation.primitive)
        if pattern and (found := pattern(graph, index, options_of(equation, options))):
            yield found


def _users(graph: Graph, var: Var) -> list[JaxprEqn]:
    """For one that lies in another call than the variable, that call, whose name says more."""
    home = graph.calls.get(graph.index_of(var))
    return [
        graph.equations[i] if graph.calls.get(i, home) is home else graph.calls[i]
        for i in graph.users[var]
        if i < len(graph.equations)
    ]


def _what_follows(graph: Graph, chain: Chain, is_called: bool) -> str:
    """For a chain of which no pattern had anything to say."""
    if chain.activation:
        return ""
    if not (users := _users(graph, chain.result)):
        outside = "what follows lies outside the jit, loop or checkpoint that it is in"
        return outside if is_called else ""
    names = []
    for user in users:
        # A cast tells less than what it is for, which is often a norm's sums.
        is_cast = user.primitive is lax.convert_element_type_p
        for step in (is_cast and _users(graph, user.outvars[0])) or [user]:
            if step.primitive is MOMENTS:  # A norm has its own entry in `explain`.
                return ""
            if not is_convolution(step.primitive):
                names.append(
                    step.params["name"] if step.primitive.name == "jit" else step.primitive.name
                )
    listed = ", ".join(dict.fromkeys(names))
    return listed and f"what follows is no bias, residual or known activation: {listed}"


def _grow(graph: Graph, chain: Chain, taken: set[int], is_called: bool) -> Chain:
    if chain.aval.dtype.name not in NATIVE_DTYPES:
        return chain
    best = chain
    while True:
        refusal = ""
        for pattern in NEIGHBOURS:
            found = pattern(graph, chain)
            if isinstance(found, Chain):
                if taken.isdisjoint(found.own_indices[len(chain.own_indices) :]):
                    break
                found = "the sum after it has joined the later of its two convolutions"
            refusal = refusal or found or ""
        else:
            if chain.awaits_cast and chain.is_wide:
                refusal = f"what follows is in float32, and not cast back to {chain.widened_from}"
            return dataclasses.replace(
                best, left_out=refusal or _what_follows(graph, chain, is_called)
            )
        chain = found
        best = chain if chain.has_gained and not chain.awaits_cast else best


def _trace_back(graph: Graph, source: Source) -> Source:
    best = source
    while True:
        found = next(filter(None, (pattern(graph, source) for pattern in PREDECESSORS)), "")
        if isinstance(found, str):
            return dataclasses.replace(best, left_out=found)
        source = found
        best = source if source.has_gained else best


def find_chains(graph: Graph, options: Options, is_called: bool = False) -> list[Chain]:
    """`is_called` says whether the jaxpr is a part of a larger one."""
    chains: list[Chain] = []
    taken: set[int] = set()
    # Backwards, so that of two convolutions in a sum, the earlier is the later one's residual.
    for chain in reversed(list(_start(graph, options, RAISED))):
        chain = with_moments(graph, _grow(graph, chain, taken, is_called))
        taken.update(chain.own_indices)
        chains.append(dataclasses.replace(chain, source=_trace_back(graph, chain.source)))
    return chains


def find_matches(graph: Graph, options: Options, is_called: bool = False) -> list[Match]:
    return [*_start(graph, options, REPLACED), *find_chains(graph, options, is_called)]
