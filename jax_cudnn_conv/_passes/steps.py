"""The pointwise nodes that a region can compute."""

import numpy as np

from .._region.operations import COMPARISONS, LOGIC, OPERATIONS
from .._region.region import DTYPES
from .graph import Graph, Node

CAST = "convert_element_type"
_SPELLED = ("add_any", "square", "one_minus_square", "integer_pow", "clamp", CAST)
_MOST_POWER = 8
_FLOATS = frozenset(map(np.dtype, DTYPES))
_FLOATS_AND_BOOL = _FLOATS | {np.dtype(bool)}


def is_small(node: Node) -> bool:
    """Whether it is the same at every position."""
    return all(size == 1 for size in node.shape[1:-1]) and len(node.shape) != 1


def whole_inputs(node: Node) -> list[Node]:
    return [used for used in node.inputs if used.shape == node.shape]


def is_step(node: Node) -> bool:
    if not is_pointwise(node) or not whole_inputs(node):
        return False
    return all(used.shape == node.shape or is_small(used) for used in node.inputs)


def is_pointwise(node: Node) -> bool:
    """Whether a region has its operation, whatever the shapes of its inputs."""
    name = node.name
    if (name not in OPERATIONS and name not in _SPELLED) or not node.origin.is_open:
        return False
    if len(node.shape) < 2 or node.params.get("accuracy") is not None:
        return False
    if abs(node.params.get("y", 1)) > _MOST_POWER or (name == "select_n" and len(node.inputs) != 3):
        return False
    # lax adds predicates, for one, with another meaning than numbers have.
    takes_predicates = name in LOGIC or name in ("select_n", CAST, "eq", "ne")
    allowed = _FLOATS_AND_BOOL if takes_predicates else _FLOATS
    is_result_allowed = name in COMPARISONS or node.dtype in allowed
    return is_result_allowed and all(used.dtype in allowed for used in node.inputs)


def last_step(graph: Graph, node: Node) -> Node:
    """The end of the chain of steps from a node, each of which alone reads the one before."""
    while (user := graph.only_user(node)) and is_step(user) and user.shape == node.shape:
        node = user
    return node


def is_along_channels(node: Node, name: str) -> bool:
    """Whether it is a "concatenate" or a "split", as named, along its last axis."""
    if node.name != name or not node.origin.is_open:
        return False
    return node.params["axis" if name == "split" else "dimension"] == len(node.inputs[0].shape) - 1


def is_widening(node: Node) -> bool:
    if node.name != CAST or not is_step(node):
        return False
    return node.inputs[0].dtype != bool and node.dtype.itemsize > node.inputs[0].dtype.itemsize


def narrowest(node: Node) -> Node:
    """The value before any casts that lose nothing."""
    while is_widening(node):
        node = node.inputs[0]
    return node
