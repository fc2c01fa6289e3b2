"""The pointwise nodes that a region can compute, and the making of a region from them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._region.operations import COMPARISONS, LOGIC, OPERATIONS
from .._region.region import DTYPES, Instruction, Region, Sum
from .constants import scalar_of
from .graph import Graph, Node, postorder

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
    name = node.name
    if (name not in OPERATIONS and name not in _SPELLED) or not node.origin.is_open:
        return False
    if len(node.shape) < 2 or not whole_inputs(node) or node.params.get("accuracy") is not None:
        return False
    if abs(node.params.get("y", 1)) > _MOST_POWER or (name == "select_n" and len(node.inputs) != 3):
        return False
    if not all(used.shape == node.shape or is_small(used) for used in node.inputs):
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


class Built(NamedTuple):
    region: Region
    operands: list[Node]
    computed: list[Node]
    places: list[int]  # For each of the sums that were asked for, its number among the region's.


class _Code:
    """Equal instructions are one."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._numbers: dict[Instruction, int] = {}

    def append(self, instruction: Instruction) -> int:
        self.instructions.append(instruction)
        return len(self.instructions) - 1

    def __call__(self, name: str, *arguments: int, text: str = "") -> int:
        instruction = Instruction(name, arguments, text)
        if instruction not in self._numbers:
            self._numbers[instruction] = self.append(instruction)
        return self._numbers[instruction]

    def constant(self, value: float) -> int:
        return self("constant", text=float(value).hex())

    def product(self, factors: Sequence[int]) -> int:
        first, *others = factors
        for factor in others:
            first = self("mul", first, factor)
        return first

    def step(self, node: Node, arguments: list[int]) -> int:
        name, power = node.name, node.params.get("y", 2)
        if name == CAST:
            is_test = node.dtype == bool and node.inputs[0].dtype != bool
            return self("ne", *arguments, self.constant(0)) if is_test else arguments[0]
        if name in ("square", "integer_pow"):
            value = self.product(arguments * abs(power) or [self.constant(1)])
            return self("div", self.constant(1), value) if power < 0 else value
        if name == "one_minus_square":
            sides = (self(name, self.constant(1), *arguments) for name in ("add", "sub"))
            return self("mul", *sides)
        if name == "clamp":
            low, value, high = arguments
            return self("min", self("max", value, low), high)
        return self("add" if name == "add_any" else name, *arguments)


def build(
    stores: Sequence[Node],
    sums: Sequence[Node],
    computes: Callable[[Node], bool],
    source: Node | None = None,
) -> Built:
    """The region with those results. It reads the nodes that it does not compute, and `source` is
    its pass."""
    roots = [*stores, *(factor for total in sums for factor in total.inputs)]
    shape, code = roots[0].shape, _Code()
    values = {source: code("input")} if source else {}
    operands, computed = [], []

    def is_inside(node: Node) -> bool:
        return node.shape == shape and (node in stores or computes(node)) and node is not source

    for node in postorder(roots, lambda node: node.inputs if is_inside(node) else ()):
        if is_inside(node):
            value = code.step(node, [values[used] for used in node.inputs])
            # A store rounds its value, which the other uses of an equal one must not see.
            is_shared = node in stores and any(values[other] == value for other in values)
            values[node] = code.append(Instruction("max", (value, value))) if is_shared else value
            computed.append(node)
        elif (constant := scalar_of(node)) is not None and node.shape != shape:
            values[node] = code.constant(constant)
        elif node is not source:
            has_rows = bool(node.shape) and node.shape[0] > 1
            extent = "whole" if node.shape == shape else "row" if has_rows else "channel"
            values[node] = code.append(Instruction(extent, (), node.dtype.name))
            operands.append(node)
    wanted = [
        Sum(code.product([values[factor] for factor in total.inputs]), isinstance(total.type, list))
        for total in sums
    ]
    distinct = tuple(dict.fromkeys(wanted))
    floats = (node.dtype for node in operands if node.shape == shape and node.dtype != bool)
    region = Region(
        tuple(code.instructions),
        stores[0].dtype if stores else next(floats, np.dtype(np.float32)),
        tuple(values[node] for node in stores),
        distinct,
        any(total.params["by_example"] for total in sums),
    )
    return Built(region, operands, computed, list(map(distinct.index, wanted)))
