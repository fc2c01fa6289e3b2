"""A region's program, its form on the way to the handler, and its meaning in JAX.

Its tensors have the batch first and the channels last. It computes in float32, and rounds only what
it stores. ffi/region/region.h reads it.

A region without a pass may go by cells: it may reduce the channels of a position, and either pool
or pad. ffi/region/cells/kernels/schedule.h defines the terms.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._conv.problem import Shape
from .._runtime.custom_call import Attributes
from . import halos, pool_window
from .bits import BYTE, pack_bits, unpack_bits
from .halos import Halos
from .operations import LOGIC, OPERATIONS
from .pool_window import WINNER, Axes

DTYPES = ("float16", "bfloat16", "float32")
# These operands have a value for each channel, or for each example and channel.
SMALL = ("channel", "row")
# The others have one for each element, or for each window and channel. What is "spread" goes to the
# taps that the operand before it names, what is "folded" has halos, and "bits" are a packed mask.
EXTENTS = (*SMALL, "whole", "bits", "pooled", "spread", "folded")
CELL_OPERATIONS = (
    "channel_sum", "channel_max", "window_sum", "window_max", "window_winner",
    "repeat", "pad", "pack",
)  # fmt: skip
_ACTIVATIONS = ("logistic", "tanh", "erf", "erfc", "exp", "expm1", "sin", "cos")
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
    """A sum over the positions. Moments have three results, which `moments` describes."""

    value: int
    takes_moments: bool


class Geometry(NamedTuple):
    """A region's pooling windows, or else its halos, for every axis of a whole tensor."""

    windows: Axes = ()
    halos: Halos = ()

    @property
    def whole(self) -> Shape:
        return tuple(axis.size for axis in self.windows or self.halos)

    @property
    def other(self) -> Shape:
        """The shape of a tensor that is pooled or padded."""
        return tuple(a.out for a in self.windows) or tuple(a.padded for a in self.halos)

    def is_idle(self, axis: int) -> bool:
        own = (self.windows or self.halos)[axis]
        return own == type(own)(own.size)

    def attributes(self) -> Attributes:
        if self.halos:
            return {"halos": [n for _, *ends in self.halos[1:-1] for halo in ends for n in halo]}
        return {
            "windows": [n for a in self.windows[1:-1] for n in (a.window, a.stride, a.low, a.out)]
        }

    def apply(self, name: str, *arrays: jax.Array) -> jax.Array:
        """What the instruction of that name means, for any batch."""
        x = arrays[-1]
        if self.halos:
            return (halos.add_halos if name == "pad" else halos.fold_halos)(x, self.halos)
        axes = (pool_window.Axis(len(x)), *self.windows[1:])
        if name == "repeat":
            return pool_window.repeat(x, tuple(axis.stride for axis in axes))
        return _POOLING[name](*arrays, axes)


_POOLING: dict[str, Callable[..., jax.Array]] = {
    "window_sum": pool_window.total,
    "window_max": pool_window.largest,
    "window_winner": pool_window.winner,
    "spread": pool_window.spread,
}


def wide_dtype(*dtypes: Any) -> np.dtype:
    return np.dtype(np.float64 if np.float64 in dtypes else np.float32)


def _broadcast(x: jax.Array, shape: Shape) -> jax.Array:
    return lax.broadcast_in_dim(x, shape, range(x.ndim))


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
    overwrites: int | None = None  # The operand whose memory the last store takes, if any.
    geometry: Geometry | None = None

    @property
    def operands(self) -> list[Instruction]:
        return [instruction for instruction in self.code if instruction.name in EXTENTS]

    @property
    def goes_by_cells(self) -> bool:
        return bool(self.geometry) or any(step.name in CELL_OPERATIONS for step in self.code)

    @property
    def is_slow_in_xla(self) -> bool:
        """In 16 bits, XLA does not keep up with memory through an activation, nor where it loads
        several small operands for each element of a single tensor."""
        small = sum(operand.name in SMALL for operand in self.operands)
        is_affine = small > 1 and len(self.operands) - small == 1
        has_activation = any(step.name in _ACTIVATIONS for step in self.code)
        return self.dtype.itemsize == 2 and (is_affine or has_activation)

    @property
    def fits_a_kernel(self) -> bool:
        return (
            len(self.code) <= _MOST_INSTRUCTIONS
            and len(self.operands) <= _MOST_OPERANDS
            and sum(operand.name not in SMALL for operand in self.operands) <= _MOST_WHOLE_OPERANDS
            and len(self.stores) <= _MOST_STORES
            and sum(1 + total.takes_moments for total in self.sums) <= _MOST_COLUMNS
        )

    def operand_axes(self, whole: Sequence[_Axis]) -> list[Sequence[_Axis]]:
        """Their sizes, or anything else that goes by axis, from those of a whole tensor."""
        axes = {"channel": (whole[-1],), "row": (whole[0], whole[-1])}
        return [axes.get(operand.name, whole) for operand in self.operands]

    def epilogue_types(self, shape: Shape) -> list[tuple[Shape, np.dtype]]:
        """The types of its operands, if it follows a pass."""
        bits = (*shape[:-1], shape[-1] // 8)
        return [
            (bits if operand.name == "bits" else tuple(sizes), jnp.dtype(operand.text))
            for operand, sizes in zip(self.operands, self.operand_axes(shape), strict=True)
        ]

    def result_axes(self, whole: Sequence[_Axis]) -> list[Sequence[_Axis]]:
        small = (whole[0], whole[-1]) if self.by_example else (whole[-1],)
        return [whole] * len(self.stores) + [small] * sum(
            1 + 2 * s.takes_moments for s in self.sums
        )

    def is_whole(self, value: int) -> bool:
        """Whether it is neither pooled nor padded."""
        are_whole: list[bool] = []
        for name, arguments, _ in self.code[: value + 1]:
            is_inherited = name not in CELL_OPERATIONS or name.startswith(("channel", "pack"))
            are_whole.append(
                name in ("input", "whole", "spread", "folded", "repeat")
                or (is_inherited and any(are_whole[i] for i in arguments))
            )
        return are_whole[value] or not self.geometry

    def result_types(self, shape: Shape) -> list[jax.ShapeDtypeStruct]:
        other = (shape[0], *self.geometry.other[1:]) if self.geometry else shape

        def type_of(value: int) -> jax.ShapeDtypeStruct:
            name = self.code[value].name
            if name == "pack":
                return jax.ShapeDtypeStruct((*shape[:-1], shape[-1] // 8), BYTE)
            dtype = WINNER if name == "window_winner" else self.dtype
            return jax.ShapeDtypeStruct(shape if self.is_whole(value) else other, dtype)

        stores = list(map(type_of, self.stores))
        sums = self.result_axes(shape)[len(stores) :]
        return [*stores, *(jax.ShapeDtypeStruct(sizes, np.float32) for sizes in sums)]

    def without_pass(self) -> "Region":
        """Its input, which is its first instruction, becomes its first operand."""
        code = (Instruction("whole", (), self.dtype.name), *self.code[1:])
        return dataclasses.replace(self, code=code, overwrites=None)

    def aliases(self, operands_before: int) -> dict[int, int]:
        """Maps an operand of its call to the result that takes its memory."""
        if self.overwrites is None:
            return {}
        return {operands_before + self.overwrites: len(self.stores) - 1}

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
            **(self.geometry.attributes() if self.geometry else {}),
        }

    def evaluate(self, shape: Shape, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """Computes the region in plain JAX. It has no input."""
        wide, given = wide_dtype(self.dtype, *(a.dtype for a in operands)), iter(operands)
        read = {i for step in self.code for i in step.arguments} | {s.value for s in self.sums}
        values: list[jax.Array] = []
        stored, geometry, rank = {}, self.geometry or Geometry(), len(shape)
        types = dict(zip(self.stores, self.result_types(shape), strict=False))
        for number, (name, arguments, text) in enumerate(self.code):
            terms = [values[argument] for argument in arguments]
            if name == "constant":
                value = lax.full((1,) * rank, float.fromhex(text), wide)
            elif name in SMALL:
                value = next(given).reshape(-1, *[1] * (rank - 2), shape[-1])
            elif name in ("whole", "pooled"):
                value = next(given)
            elif name in ("bits", "pack"):
                value = pack_bits(*terms) if terms else unpack_bits(next(given))
            elif name in EXTENTS:
                winners = values[-1:] if name == "spread" else []
                value = geometry.apply(name, *winners, next(given).astype(wide))
            elif name.startswith("channel"):
                reduce = jnp.sum if name == "channel_sum" else jnp.max
                value = reduce(terms[0].astype(wide), -1, keepdims=True)
            elif name in CELL_OPERATIONS:
                value = geometry.apply(name, terms[0].astype(wide))
            else:
                predicates = len(arguments) if name in LOGIC else int(name == "select_n")
                common = np.broadcast_shapes(*(term.shape for term in terms))
                value = OPERATIONS[name](
                    *(
                        _broadcast(
                            lax.convert_element_type(term, bool if i < predicates else wide), common
                        )
                        for i, term in enumerate(terms)
                    )
                )
            if (type_ := types.get(number)) is not None:
                value = _broadcast(lax.convert_element_type(value, type_.dtype), type_.shape)
                # Or XLA would skip the rounding for the value's other uses.
                is_rounded = number in read and self.dtype != wide and arguments
                value = stored[number] = lax.optimization_barrier(value) if is_rounded else value
            values.append(value)
        results = [stored[number] for number in self.stores]
        positions = tuple(range(self.by_example, len(shape) - 1))
        for total in self.sums:
            summed = lax.convert_element_type(values[total.value], wide)
            summed = _broadcast(summed, shape) if self.is_whole(total.value) else summed
            sums = moments(summed, positions) if total.takes_moments else [summed.sum(positions)]
            results += [array.reshape(self.result_axes(shape)[-1]) for array in sums]
        return results
