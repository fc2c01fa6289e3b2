"""A region's program, its form on the way to the handler, and its meaning in JAX.

Its tensors have the batch first and the channels last. It computes in float32, and rounds only what
it stores. ffi/region/region.h reads it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._conv.problem import Shape
from .._runtime.custom_call import Attributes
from .operations import LOGIC, OPERATIONS

DTYPES = ("float16", "bfloat16", "float32")
# An operand has a value for each element, for each channel, or for each example and channel.
EXTENTS = ("whole", "channel", "row")
# The handler takes a few more, which leaves room to make a pass's result an operand.
_MOST_INSTRUCTIONS, _MOST_OPERANDS = 128, 9
# Beyond these, an epilogue would spill registers, or starve its pipeline of shared memory.
_MOST_WHOLE_OPERANDS, _MOST_STORES, _MOST_COLUMNS = 4, 2, 4

_Axis = TypeVar("_Axis")


class Instruction(NamedTuple):
    """Its value has the instruction's number."""

    name: str  # An operation's, or "input" for the pass's result, "constant", or an extent.
    arguments: tuple[int, ...] = ()
    text: str = ""  # A constant in hexadecimal, or an operand's dtype.


class Sum(NamedTuple):
    """Over the positions. Moments have three results, which `moments` describes."""

    value: int
    takes_moments: bool


def wide_dtype(*dtypes: Any) -> np.dtype:
    return np.dtype(np.float64 if np.float64 in dtypes else np.float32)


def moments(x: jax.Array, axes: Sequence[int]) -> list[jax.Array]:
    """The mean, the biased variance, and the remainder that rounding has taken off the mean."""
    mean = x.mean(axes, keepdims=True)
    deviation = x - mean
    remainder = deviation.mean(axes, keepdims=True)
    return [mean, jnp.square(deviation - remainder).mean(axes, keepdims=True), remainder]


@dataclasses.dataclass(frozen=True)
class Region:
    """Its results are its stores, and then its sums."""

    code: tuple[Instruction, ...]
    dtype: np.dtype  # Of the stores.
    stores: tuple[int, ...]
    sums: tuple[Sum, ...] = ()
    by_example: bool = False  # Whether the sums are for each example, or over all of them.
    overwrites: int | None = None  # The operand whose memory the second store takes, if any.

    @property
    def operands(self) -> list[Instruction]:
        return [instruction for instruction in self.code if instruction.name in EXTENTS]

    @property
    def fits_a_kernel(self) -> bool:
        return (
            len(self.code) <= _MOST_INSTRUCTIONS
            and len(self.operands) <= _MOST_OPERANDS
            and sum(operand.name == "whole" for operand in self.operands) <= _MOST_WHOLE_OPERANDS
            and len(self.stores) <= _MOST_STORES
            and sum(1 + total.takes_moments for total in self.sums) <= _MOST_COLUMNS
        )

    def operand_axes(self, whole: Sequence[_Axis]) -> list[Sequence[_Axis]]:
        """Their sizes, or anything else that goes by axis, from those of a whole tensor."""
        axes = {"whole": whole, "channel": (whole[-1],), "row": (whole[0], whole[-1])}
        return [axes[operand.name] for operand in self.operands]

    def result_axes(self, whole: Sequence[_Axis]) -> list[Sequence[_Axis]]:
        small = (whole[0], whole[-1]) if self.by_example else (whole[-1],)
        return [whole] * len(self.stores) + [small] * sum(
            1 + 2 * s.takes_moments for s in self.sums
        )

    def result_types(self, shape: Shape) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(sizes, self.dtype if i < len(self.stores) else np.float32)
            for i, sizes in enumerate(self.result_axes(shape))
        ]

    def without_pass(self) -> "Region":
        """Its input, which is its first instruction, becomes its first operand."""
        code = (Instruction("whole", (), self.dtype.name), *self.code[1:])
        return dataclasses.replace(self, code=code, overwrites=None)

    def aliases(self, operands_before: int) -> dict[int, int]:
        """From an operand of its call to a result."""
        return {} if self.overwrites is None else {operands_before + self.overwrites: 1}

    def attributes(self, batch: int) -> Attributes:
        lines = [
            " ".join(filter(None, (name, text, *map(str, arguments))))
            for name, arguments, text in self.code
        ]
        lines += [f"store {value}" for value in self.stores]
        lines += [f"{'moments' if s.takes_moments else 'sum'} {s.value}" for s in self.sums]
        has_rows = any(operand.name == "row" for operand in self.operands)
        return {
            "region": "; ".join(lines),
            "operand_rows": batch if has_rows else 1,
            "sum_rows": batch if self.by_example else 1,
        }

    def evaluate(self, shape: Shape, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """In plain JAX. It has no input."""
        wide, given = wide_dtype(self.dtype, *(a.dtype for a in operands)), iter(operands)
        read = {i for step in self.code for i in step.arguments} | {s.value for s in self.sums}
        values: list[jax.Array] = []
        stored = {}
        for number, (name, arguments, text) in enumerate(self.code):
            if name == "constant":
                value = lax.full(shape, float.fromhex(text), wide)
            elif name in EXTENTS:
                last = len(shape) - 1
                axes = {"whole": range(len(shape)), "channel": (last,), "row": (0, last)}[name]
                value = lax.broadcast_in_dim(next(given), shape, tuple(axes))
            else:
                predicates = len(arguments) if name in LOGIC else int(name == "select_n")
                value = OPERATIONS[name](
                    *(
                        lax.convert_element_type(values[argument], bool if i < predicates else wide)
                        for i, argument in enumerate(arguments)
                    )
                )
            if number in self.stores:
                value = lax.convert_element_type(value, self.dtype)
                # Or XLA would skip the rounding for the value's other uses.
                is_rounded = number in read and self.dtype != wide and arguments
                value = stored[number] = lax.optimization_barrier(value) if is_rounded else value
            values.append(value)
        results = [stored[number] for number in self.stores]
        positions = tuple(range(self.by_example, len(shape) - 1))
        for total in self.sums:
            terms = lax.convert_element_type(values[total.value], wide)
            sums = moments(terms, positions) if total.takes_moments else [terms.sum(positions)]
            results += [array.reshape(self.result_axes(shape)[-1]) for array in sums]
        return results
