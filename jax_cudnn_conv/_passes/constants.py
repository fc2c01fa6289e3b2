"""Works out, in NumPy, a small value that depends on none of the program's inputs."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .graph import LITERAL, Node

_MOST_NODES, _MOST_ELEMENTS = 32, 1 << 20
_SPREADS = ("broadcast_in_dim", "reshape", "rearrange")


def _broadcast(x: np.ndarray, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    places = [int(axis) for axis in broadcast_dimensions]
    sizes = [x.shape[places.index(axis)] if axis in places else 1 for axis in range(len(shape))]
    return np.broadcast_to(x.transpose(np.argsort(places).tolist()).reshape(sizes), shape)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **_: function(*operands)


_RULES: dict[str, Callable[..., Any]] = {
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "broadcast_in_dim": _broadcast,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    # Integers are divided towards zero, as the cast to the result's dtype does.
    "div": _plain(operator.truediv),
    "floor": _plain(np.floor),
    **{name: _plain(getattr(operator, name)) for name in ("add", "sub", "mul", "lt")},
    "convert_element_type": _plain(np.asarray),
}


def value_of(node: Node) -> np.ndarray | None:
    known: dict[Node, np.ndarray | None] = {}

    def work_out(node: Node) -> np.ndarray | None:
        if node.op is LITERAL:
            is_plain = isinstance(node.dtype, np.dtype) and node.size <= _MOST_ELEMENTS
            return np.asarray(node.note.val).astype(node.dtype) if is_plain else None
        if node not in known:
            known[node] = None
            is_simple = node.name in _RULES and node.origin.is_open
            if is_simple and node.size <= _MOST_ELEMENTS and len(known) <= _MOST_NODES:
                operands = [work_out(used) for used in node.inputs]
                if all(operand is not None for operand in operands):
                    with np.errstate(all="ignore"):
                        value = _RULES[node.name](*operands, **node.params)
                        known[node] = np.asarray(value).astype(node.dtype)
        return known[node]

    return work_out(node)


def scalar_of(node: Node) -> float | None:
    """The real number that every element is, if that is known."""
    while node.name in _SPREADS:
        node = node.inputs[0]
    value = value_of(node) if node.shape == () and node.dtype.kind != "c" else None
    return None if value is None else float(value)
