"""Spares the copy where a few cached frames are put before a tensor, as in a streaming decoder.

What makes the tensor stores it between blank halos, and XLA writes the frames there in place. The
gradient's larger piece is likewise read from where it lies.
"""

from collections.abc import Callable, Sequence

import jax
from jax import lax

from .._conv.problem import Shape
from .._region.halos import Halo, Halos, PaddedAxis, add_halos, fold_halos
from .._region.region import Geometry
from .._region.select import cell_obstacle
from .._sharding.mode import Mode
from .graph import RESULT, Graph, Node, Stage, Type
from .steps import is_pointwise
from .sums import is_sum


def _fill(padded: jax.Array, *pieces: jax.Array, starts: Shape, axis: int) -> jax.Array:
    for piece, start in zip(pieces, starts, strict=True):
        padded = lax.dynamic_update_slice_in_dim(padded, piece, start, axis)
    return padded


def _around(shapes: Sequence[Shape], place: int, axis: int) -> Halos:
    """The room that the other pieces take beside that one."""
    before, after = (
        Halo(sum(s[axis] for s in side)) for side in (shapes[:place], shapes[place + 1 :])
    )
    sizes = enumerate(shapes[place])
    return tuple(PaddedAxis(n, before, after) if i == axis else PaddedAxis(n) for i, n in sizes)


class Frames(Stage):
    def __init__(self, old: Graph, mode_for: Callable[..., Mode]) -> None:
        super().__init__(old)
        self._mode_for = mode_for

    def applies(self) -> bool:
        self._found: dict[Node, tuple[int, Halos]] = {}  # With the place of the largest piece.
        for node in self.old.nodes:
            if node.name in ("concatenate", "split") and (found := self._largest_piece(node)):
                self._found[node] = found
        self._holders = {
            node.inputs[place]: node for node, (place, _) in self._found.items() if node.shape
        }
        return bool(self._found)

    def _largest_piece(self, node: Node) -> tuple[int, Halos] | None:
        options, is_split = node.origin.options, node.name == "split"
        if not (options and node.origin.is_open):
            return None
        axis = node.params["axis" if is_split else "dimension"]
        pieces = node.type if is_split else node.inputs
        shapes = [piece.shape for piece in pieces]
        place = shapes.index(max(shapes))
        halos = _around(shapes, place, axis)
        if not 0 < axis < len(halos) - 1 or 2 * halos[axis].size <= halos[axis].padded:
            return None
        if not (is_split or is_pointwise(pieces[place])):
            return None
        is_whole = self._mode_for(node.origin.equation.invars[0].aval) is Mode.WHOLE
        obstacle = cell_obstacle(shapes[place], pieces[place].dtype, Geometry(halos=halos), options)
        return (place, halos) if is_whole and not obstacle else None

    def _joined(self, node: Node) -> Node:
        (place, halos), axis = self._found[node], node.params["dimension"]
        pieces, type_ = [self.made[used] for used in node.inputs], Type(node.shape, node.dtype)
        starts = [sum(piece.shape[axis] for piece in pieces[:i]) for i in range(len(pieces))]
        del starts[place]
        padded = self.new.apply(add_halos, [pieces.pop(place)], type_, halos=halos)
        return self.new.apply(_fill, [padded, *pieces], type_, starts=tuple(starts), axis=axis)

    def visit(self, node: Node) -> Node | None:
        source = node.inputs[0] if node.inputs else node
        if node in self._found and node.name == "concatenate":
            return self._joined(node)
        if node.op is RESULT and source in self._found:
            place, halos = self._found[source]
            if node.params["index"] != place or not all(
                u and (is_pointwise(u) or is_sum(u)) for u in self.old.users[node]
            ):
                return None
            type_ = Type(node.shape, node.dtype)
            return self.new.apply(fold_halos, [self.made[source.inputs[0]]], type_, halos=halos)
        # The frames for the next call come out of the concatenation, so the piece is stored once.
        holder = self._holders.get(source) if node.name == "slice" and node.origin.is_open else None
        if not holder or not all(used in self.made for used in holder.inputs):
            return None
        shifts = [axis.before.length for axis in self._found[holder][1]]
        params = node.params | {
            name: tuple(i + shift for i, shift in zip(node.params[name], shifts, strict=True))
            for name in ("start_indices", "limit_indices")
        }
        return self.new.apply(
            node.op, [self._joined(holder)], Type(node.shape, node.dtype), **params
        )
