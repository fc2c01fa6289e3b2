"""Finds what the result of a chain is combined with, for the patterns that take a term in."""

from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from .affine import Thin
from .chain import Chain
from .graph import Graph, shape_of
from .views import is_reshape, same_axis

_MOST_STEPS = 16


class Combination(NamedTuple):
    equation: int  # Its index.
    operation: str
    term: Any
    obstacle: str  # Why no pattern can take it in, if that is so.


def operation_of(equation: JaxprEqn, own: Any) -> str:
    """Its primitive's name, with "r" in front if `own` comes second where that matters."""
    name = equation.primitive.name.removesuffix("_any")
    return "r" + name if name in ("sub", "div") and equation.invars[0] is not own else name


def find_combination(graph: Graph, chain: Chain, *operations: str) -> Combination | None:
    for index in graph.users[chain.result]:
        if index == len(graph.equations):
            continue
        equation = graph.equations[index]
        others = [atom for atom in equation.invars if atom is not chain.result]
        name = operation_of(equation, chain.result)
        if name not in operations or not others:
            continue
        obstacle = ""
        if chain.activation:
            if graph.only_user(chain.result) is None:  # A skip connection starts here.
                return None
            obstacle = "it is added after the activation"
        elif graph.only_user(chain.result) is None:
            obstacle = "what it is added to is used elsewhere too, and so must be stored"
        elif equation.outvars[0].aval != chain.aval:
            obstacle = "the sum has another shape, type or sharding"
        return Combination(index, name, others[0], obstacle)
    return None


def unbroadcast(graph: Graph, term: Any) -> Thin:
    """The term before it was repeated along any axis, or else as it is."""
    axes = {i: i for i, size in enumerate(shape_of(term)) if size != 1}  # The term's, by its own.
    thinnest = Thin(term, tuple(axes.values()))
    for _ in range(_MOST_STEPS):
        source = graph.producer(
            term, "broadcast_in_dim", "transpose", "reshape", "squeeze", "pvary"
        )
        if source is None:
            break
        new, term, name = shape_of(term), source.invars[0], source.primitive.name
        own = [i for i, size in enumerate(shape_of(term)) if size != 1]
        if name == "broadcast_in_dim":
            places = [source.params["broadcast_dimensions"][i] for i in own]
        elif name == "transpose":
            places = [source.params["permutation"].index(i) for i in own]
        else:
            places = [same_axis(shape_of(term), i, new) for i in own]
            if None in places or not (name == "pvary" or is_reshape(source)):
                break
        axes = {i: axes[place] for i, place in zip(own, places, strict=True)}
        if len(axes) < len(thinnest.axes):
            thinnest = Thin(term, tuple(axes.values()))
    return thinnest
