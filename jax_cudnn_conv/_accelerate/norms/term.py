"""What a norm's input is shifted or scaled by: small arrays, however early they were broadcast."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..._conv.problem import Shape
from ..._fusion.epilogue import cast
from ..affine import Thin
from ..graph import Graph, shape_of
from ..terms import unbroadcast

_MOST_DEPTH = 3
OPERATIONS: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(lax, name) for name in ("add", "sub", "mul", "div", "neg", "sqrt", "rsqrt")},
    "rsub": lambda a, b: b - a,
}
SHIFTS, SCALES = ("add", "sub", "rsub"), ("mul", "div")


class Term(NamedTuple):
    """A small array, or an operation on terms."""

    thin: Thin | None
    operation: str = ""
    operands: tuple["Term", ...] = ()

    @property
    def leaves(self) -> list[Thin]:
        return [self.thin] if self.thin else [leaf for o in self.operands for leaf in o.leaves]

    @property
    def axes(self) -> set[int]:
        """Those along which it varies."""
        return {axis for leaf in self.leaves for axis in leaf.axes}

    def value(self, leaves: Iterator[Any], shape: Shape, dtype: Any) -> jax.Array:
        """In a shape that has only to be long enough along its `axes`."""
        if self.thin is None:
            return OPERATIONS[self.operation](
                *(o.value(leaves, shape, dtype) for o in self.operands)
            )
        array = self.thin.ordered(cast(jnp.asarray(next(leaves)), dtype), range(len(shape)))
        return lax.broadcast_in_dim(array, shape, sorted(self.thin.axes))


def term_of(graph: Graph, atom: Any, whole: Shape, depth: int = _MOST_DEPTH) -> Term:
    """`whole` is the shape that it is combined with."""
    thin = unbroadcast(graph, atom)
    equation = graph.producer(atom, *OPERATIONS)
    if equation is None or depth == 0 or shape_of(atom) != whole:
        return Term(thin)
    operands = tuple(term_of(graph, operand, whole, depth - 1) for operand in equation.invars)
    return Term(None, equation.primitive.name, operands)
