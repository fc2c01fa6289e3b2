"""Names a layer by the path to its weights, for frameworks that give it no scope of its own."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jax import lax
from jax.extend.core import Jaxpr

from ..._conv.primitives import is_convolution, pass_of
from ..._passes.flatten import flatten
from ..._passes.graph import INPUT, VIEWS, Node

Paths = Mapping[Any, str]  # For a jaxpr's variables, as in "blocks/0/conv/weight".

_WEIGHT = re.compile(r"(.+)/(weight|kernel|w)(/value)?")
_MOST_STEPS = 16  # From a parameter to the layer, as for casts and weight norm.


def paths_of_arguments(jaxpr: Jaxpr) -> Paths:
    """Reads the paths from the names that `jit` has noted. Some frameworks flatten a model first,
    and leave no path."""
    paths = ("/".join(re.findall(r"\w+", name)[1:]) for name in jaxpr.debug_info.arg_names or ())
    pairs = zip(jaxpr.invars, paths, strict=False)
    return {var: path for var, path in pairs if _WEIGHT.fullmatch(path)}


def paths_within(inner: Jaxpr, inputs: Iterable[Node], paths: Paths) -> Paths:
    """A loop's or a branch's own operands come before those that it passes on."""
    pairs = zip(reversed(inner.invars), reversed([*inputs]), strict=False)
    return {var: path for var, used in pairs if (path := _path_of(used, paths))}


def _path_of(node: Node, paths: Paths) -> str:
    return paths.get(node.params["var"], "") if node.op is INPUT else ""


def _layer_of(weight: Node, paths: Paths) -> str:
    node = weight
    for _ in range(_MOST_STEPS):
        if not node.inputs or node.op is lax.dot_general_p or is_convolution(node.op):
            break
        node = max(node.inputs, key=lambda used: used.size if _has_size(used) else 0)
    path = _path_of(node, paths)
    if not re.search(r"[^\d/]", path):  # A place in a list of weights says less than a line does.
        return ""
    return found[1] if (found := _WEIGHT.fullmatch(path)) else path


def _has_size(node: Node) -> bool:
    return node.shape is not None and all(isinstance(size, int) for size in node.shape)


def _base(node: Node) -> Node:
    while node.name in VIEWS:
        node = node.inputs[0]
    return node


def layer_names(jaxpr: Jaxpr, paths: Paths) -> dict[int, str]:
    """The layers' names, by the position of each convolution's equation."""
    convolutions = (
        [node for node in flatten(jaxpr).nodes if is_convolution(node.op)] if paths else []
    )
    names, readers = {}, collections.defaultdict(list)
    for node in convolutions:
        pass_ = pass_of(node.op)
        weight, data = node.inputs[:: 1 if pass_ and pass_.operands[0] == "w" else -1]
        if name := _layer_of(weight, paths):
            names[node.origin.position] = name
            readers[_base(data), weight.size].append(name)
    # A weight gradient reads no weights, but x and dy, as its layer's other passes do.
    for node in convolutions:
        votes = [name for used in node.inputs for name in readers[_base(used), node.size]]
        if votes:
            names.setdefault(node.origin.position, max(votes, key=votes.count))
    return names
