"""A program as a graph of values, and the way that a stage makes one graph from another."""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from .._conv.problem import Shape
from .._region.operations import OPERATIONS
from .._runtime.options import Options

# The operations that are neither a primitive nor a function of arrays.
INPUT, LITERAL, RESULT, PASS = "input", "literal", "result", "pass"

_Item = TypeVar("_Item", bound=Hashable)


class Type(NamedTuple):
    """The type of a value that the pass has made. It leaves the sharding to XLA."""

    shape: Shape
    dtype: Any


class Origin(NamedTuple):
    """The user's equation that a node comes from."""

    equation: JaxprEqn
    calls: tuple[JaxprEqn, ...]  # Those that it was taken out of, from the outermost in.
    position: int
    options: Options | None  # If it is marked.
    is_open: bool  # Whether it says no more than its primitive, on arrays of known sizes.


class Node:
    """A value, or an operation with several results, each of which has a RESULT node."""

    __slots__ = (
        "after", "anchor", "dtype", "inputs", "is_original", "name", "note", "number", "op",
        "origin", "params", "shape", "type",
    )  # fmt: skip

    def __init__(
        self, op: Any, inputs: tuple["Node", ...], type_: Any, params: dict[str, Any], origin: Any
    ) -> None:
        self.op, self.inputs, self.type, self.params = op, inputs, type_, params
        self.origin: Origin = origin
        self.name: str = op if isinstance(op, str) else getattr(op, "name", None) or op.__name__
        # Tokens, and operations with several results, have neither.
        self.shape: Any = getattr(type_, "shape", None)
        self.dtype: Any = getattr(type_, "dtype", None)
        self.number = 0
        self.is_original = False  # Whether it is its origin's equation, with all of its types.
        self.after: Node | None = None  # If it has effects, the last node before it that has.
        self.anchor: Options | None = None  # Those of the pass whose layout it keeps, if any.
        self.note: Any = None  # For `explain`.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dependencies(self) -> tuple["Node", ...]:
        return (*self.inputs, self.after) if self.after else self.inputs


def postorder(roots: Iterable[_Item], children: Callable[[_Item], Iterable[_Item]]) -> list[_Item]:
    """Without recursion, as a program can be far deeper than Python's stack."""
    order, seen = [], set()
    stack: list[tuple[Any, Any]] = [(None, iter(roots))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(children(child))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


class Graph:
    """Equal operations on equal inputs are one node. Nodes are numbered in program order."""

    def __init__(self) -> None:
        self.outputs: list[Node] = []
        self.last_effect: Node | None = None
        self.origin: Any = None  # Of the nodes that are made next.
        self._known: dict[Hashable, Node] = {}
        self._count = 0

    def add(self, node: Node, may_merge: bool = True) -> Node:
        if may_merge:
            key = (node.op, node.inputs, node.shape, node.dtype, *node.params.items())
            if (known := self._known.setdefault(key, node)) is not node:
                return known
        node.number = self._count = self._count + 1
        return node

    def apply(self, op: Any, inputs: Sequence[Node], type_: Any, /, **params: Hashable) -> Node:
        """`op` is a primitive, or a function of the inputs and the parameters. For several results,
        the type is a list."""
        return self.add(Node(op, tuple(inputs), type_, params, self.origin))

    def results(self, node: Node) -> list[Node]:
        return [self.apply(RESULT, [node], type_, index=i) for i, type_ in enumerate(node.type)]

    def literal(self, literal: Literal) -> Node:
        node = Node(LITERAL, (), literal.aval, {}, self.origin)
        node.note = literal
        if node.shape == () and isinstance(node.dtype, np.dtype):
            node.params = {"bits": np.asarray(literal.val, node.dtype).tobytes()}
        return self.add(node, bool(node.params))

    def copy(self, node: Node, inputs: Sequence[Node]) -> Node:
        new = Node(node.op, tuple(inputs), node.type, node.params, node.origin)
        new.is_original, new.anchor, new.note = node.is_original, node.anchor, node.note
        if node.is_original:
            if node.origin.equation.effects:
                new.after, self.last_effect = self.last_effect, new
            return self.add(new, node.origin.is_open and node.name in _MERGED)
        return self.add(new, node.op not in (INPUT, LITERAL) or "bits" in node.params)

    @property
    def roots(self) -> list[Node]:
        """The results, and the last effect, which depends on all earlier ones."""
        return [*self.outputs, *filter(None, [self.last_effect])]

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The nodes that a result or an effect needs. The graph is then complete."""
        needed, unvisited = set(self.roots), self.roots
        while unvisited:
            for used in unvisited.pop().dependencies:
                if used not in needed:
                    needed.add(used)
                    unvisited.append(used)
        return sorted(needed, key=lambda node: node.number)

    @functools.cached_property
    def users(self) -> dict[Node, list[Node | None]]:
        """The readers of each node, among which None stands for the program's results."""
        users: dict[Node, list[Node | None]] = collections.defaultdict(list)
        for node in self.nodes:
            for used in dict.fromkeys(node.inputs):
                users[used].append(node)
        for node in self.outputs:
            users[node].append(None)
        return users

    def only_user(self, node: Node) -> Node | None:
        return self.users[node][0] if len(self.users[node]) == 1 else None


# The names of the pointwise primitives, and of those that only rearrange or repeat an array.
POINTWISE = frozenset((
    *OPERATIONS, "add_any", "atan2", "cbrt", "ceil", "clamp", "convert_element_type", "cosh",
    "erf_inv", "exp2", "floor", "integer_pow", "is_finite", "one_minus_square", "reduce_precision",
    "rem", "round", "sinh", "square", "tan", "xor",
))  # fmt: skip
VIEWS = frozenset(("broadcast_in_dim", "reshape", "squeeze", "tile", "transpose"))
_MERGED = POINTWISE | VIEWS | {"reduce_sum", "rev"}


class Stage:
    """Makes a new graph, node by node. A subclass looks at the old one, and says what to change."""

    def __init__(self, old: Graph) -> None:
        self.old, self.new = old, Graph()
        self.made: dict[Node, Node] = {}

    def applies(self) -> bool:
        return True

    def visit(self, node: Node) -> Node | None:
        """What stands for the node in the new graph, unless that is its copy."""
        raise NotImplementedError

    def copy(self, node: Node) -> Node:
        return self.new.copy(node, [self.made[used] for used in node.inputs])

    def run(self) -> Graph:
        if not self.applies():
            return self.old
        for node in self.old.nodes:
            self.new.origin = node.origin
            self.made[node] = self.visit(node) or self.copy(node)
        self.new.outputs = [self.made[node] for node in self.old.outputs]
        return self.new
