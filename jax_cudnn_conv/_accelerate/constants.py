"""Works out, in NumPy, a small value of a jaxpr that depends on none of its inputs."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import Literal

from .graph import Graph, shape_of

_MOST_EQUATIONS, _MOST_ELEMENTS = 32, 1 << 20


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
    **dict.fromkeys(("convert_element_type", "pvary", "copy"), _plain(np.asarray)),
}


def value_of(graph: Graph, atom: Any) -> np.ndarray | None:
    known: dict[Any, np.ndarray | None] = {}

    def work_out(atom: Any) -> np.ndarray | None:
        aval: Any = atom.aval
        if isinstance(atom, Literal):
            return np.asarray(atom.val).astype(aval.dtype)
        if atom not in known:
            known[atom], equation, shape = None, graph.producer(atom, *_RULES), shape_of(atom)
            is_small = all(isinstance(n, int) for n in shape) and aval.size <= _MOST_ELEMENTS
            if equation is not None and is_small and len(known) <= _MOST_EQUATIONS:
                operands = [work_out(operand) for operand in equation.invars]
                if all(operand is not None for operand in operands):
                    with np.errstate(all="ignore"):
                        value = _RULES[equation.primitive.name](*operands, **equation.params)
                        known[atom] = np.asarray(value).astype(aval.dtype)
        return known[atom]

    return work_out(atom)
