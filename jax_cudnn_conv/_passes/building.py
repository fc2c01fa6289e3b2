"""Makes a region from the nodes that it is to store and to sum."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._conv.problem import Shape
from .._region.bits import pack_bits, unpack_bits
from .._region.pool_window import WINNER
from .._region.region import Instruction, Region, Sum
from .cells import LOADS, CellStep
from .constants import scalar_of
from .graph import Node, postorder
from .steps import CAST, is_small


class Built(NamedTuple):
    region: Region
    operands: list[Node]
    computed: list[Node]
    shape: Shape  # Of its whole tensors.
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
    cell_steps: Mapping[Node, CellStep],
    source: Node | None = None,
) -> Built | None:
    """The region with those results. It reads the nodes that it does not compute, and `source` is
    its pass. There is none if it would pool or pad in more than one way."""
    roots = [*stores, *(factor for total in sums for factor in total.inputs)]
    shape = roots[0].shape

    def is_inside(node: Node) -> bool:
        is_tensor = node.shape == shape or not is_small(node)
        return is_tensor and (node in stores or computes(node)) and node is not source

    def inputs_of(node: Node) -> Sequence[Node]:
        is_loaded = node in cell_steps and cell_steps[node].name in LOADS
        return node.inputs if is_inside(node) and not is_loaded else ()

    order = postorder(roots, inputs_of)
    computed = [*filter(is_inside, order)]
    mixing = {
        node: cell_steps[node] for node in computed if node in cell_steps and cell_steps[node].name
    }
    geometry, *others = {step.geometry for step in mixing.values() if step.geometry} or [None]
    if geometry:
        shape = geometry.whole
    elif roots[0].op is pack_bits:
        shape = roots[0].inputs[0].shape
    last_steps = {node for node, step in mixing.items() if step.name in ("pad", "pack")}
    shapes = (shape, geometry.other) if geometry and geometry.windows else (shape,)
    is_misfit = any(node.shape not in shapes and node not in last_steps for node in roots)
    if (
        others
        or is_misfit
        or any(not last_steps.isdisjoint(node.inputs) for node in (*computed, *sums))
    ):
        return None

    code, operands = _Code(), []
    values = {source: code("input")} if source else {}

    def load(node: Node, extent: str) -> int:
        operands.append(node)
        return code.append(Instruction(extent, (), node.dtype.name))

    for node in order:
        name = mixing[node].name if node in mixing else ""
        if name in LOADS:
            for used, extent in zip(
                node.inputs, ("pooled", name)[-len(node.inputs) :], strict=True
            ):
                values[node] = load(used, extent)
        elif is_inside(node):
            arguments = [values[used] for used in node.inputs]
            value = code(name, *arguments) if name else code.step(node, arguments)
            # A store rounds its value, which the other uses of an equal one must not see.
            is_shared = node in stores and any(values[other] == value for other in values)
            values[node] = code.append(Instruction("max", (value, value))) if is_shared else value
        elif node.shape in shapes:
            if node.op is unpack_bits and source:
                values[node] = load(node.inputs[0], "bits")
            elif node is not source:
                values[node] = load(node, "whole" if node.shape == shape else "pooled")
        elif (constant := scalar_of(node)) is not None:
            values[node] = code.constant(constant)
        elif is_small(node):
            values[node] = load(node, "row" if node.shape and node.shape[0] > 1 else "channel")
        else:
            return None
    wanted = [
        Sum(code.product([values[factor] for factor in total.inputs]), isinstance(total.type, list))
        for total in sums
    ]
    distinct = tuple(dict.fromkeys(wanted))
    tensors = (node for node in operands if node.shape == shape or not is_small(node))
    floats = (node.dtype for node in tensors if node.dtype not in (bool, WINNER))
    stored = (node.dtype for node in stores if node.dtype != WINNER)
    region = Region(
        tuple(code.instructions),
        next(itertools.chain(stored, floats), np.dtype(np.float32)),
        tuple(values[node] for node in stores),
        distinct,
        any(total.params["by_example"] for total in sums),
        geometry=geometry,
    )
    return Built(region, operands, computed, shape, list(map(distinct.index, wanted)))
