"""Finds circular, reflect, symmetric and edge padding, and its gradient, however it is written.

Either is a few slices of one array, which are reversed, repeated, concatenated or added. Such steps
only move elements along one axis at a time, so the stage follows where each element goes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._region.halos import Halo, Halos, PaddedAxis, add_halos, fold_halos
from .constants import scalar_of
from .graph import RESULT, Node, Stage

_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", "reduce_sum")
_FOLLOWED = frozenset((*_RESHAPES, "concatenate", "add", "add_any", "rev", "tile", "pad"))


class _Moves(NamedTuple):
    """Along an axis, which is now `size` long, element sources[i] has been added to targets[i]."""

    sources: np.ndarray
    targets: np.ndarray
    size: int

    def shifted(self, by: int, size: int) -> "_Moves":
        kept = (self.targets + by >= 0) & (self.targets + by < size)
        return _Moves(self.sources[kept], self.targets[kept] + by, size)

    def equals(self, other: "_Moves") -> bool:
        pairs: Any = zip(self, other, strict=True)
        return self is other or all(np.array_equal(*pair) for pair in pairs)


def _unmoved(size: int) -> _Moves:
    return _Moves(np.arange(size), np.arange(size), size)


def _added(parts: Sequence[_Moves]) -> _Moves:
    sources, targets, sizes = zip(*parts, strict=True)
    return _Moves(np.concatenate(sources), np.concatenate(targets), sizes[0])


def _concatenated(parts: Sequence[_Moves]) -> _Moves:
    *starts, size = np.cumsum([0, *(part.size for part in parts)]).tolist()
    return _added([part.shifted(start, size) for part, start in zip(parts, starts, strict=True)])


def _tiled(moves: _Moves, count: int) -> _Moves:
    return _concatenated([moves] * count) if count else moves.shifted(0, 0)


class _Map(NamedTuple):
    """How a value is made from one array. The value's shape may differ by axes of size 1."""

    source: Node
    axes: tuple[_Moves, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(moves.size for moves in self.axes)

    def along(self, axis: int, moves: _Moves) -> "_Map":
        return self._replace(axes=(*self.axes[:axis], moves, *self.axes[axis + 1 :]))


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _reshaped(node: Node, given: _Map) -> _Map | None:
    """Edge padding repeats a slice along a new axis, which it then merges with the sliced one."""
    old, params = node.inputs[0].shape, node.params
    places = [*map(int, params.get("broadcast_dimensions", ()))]
    if params.get("dimensions") is not None and node.name == "reshape":
        return None
    if places != sorted(places):
        return None
    if _without_ones(node.shape) == _without_ones(old):
        return given
    if node.name == "reduce_sum":
        changed, shape = [axis for axis in params["axes"] if old[axis] != 1], old
    else:
        sizes, shape = dict(zip(places, old, strict=False)), node.shape
        changed = [axis for axis, size in enumerate(shape) if size != sizes.get(axis, 1)]
    if len(changed) != 1 or node.name == "reshape":
        return None
    rank = len(_without_ones(shape[: changed[0]]))
    for axis, moves in enumerate(given.axes):
        if len(_without_ones(given.shape[:axis])) != rank:
            continue
        if node.name == "reduce_sum" and moves.size != 1:
            return given.along(axis, _Moves(moves.sources, 0 * moves.targets, 1))
        is_sliced = moves.size == 1 < given.source.shape[axis]
        if node.name == "broadcast_in_dim" and is_sliced:
            return given.along(axis, _tiled(moves, shape[changed[0]]))
    return None


def _combined(node: Node, maps: list[_Map]) -> _Map | None:
    """The map of a concatenation or an addition, whose operands may differ along only one axis."""
    if node.name != "concatenate":
        maps = [m for m in maps if all(moves.sources.size for moves in m.axes)] or maps
    first = maps[0]
    if any(other.source is not first.source for other in maps):
        return None
    differing = {
        axis
        for other in maps
        for axis, moves in enumerate(other.axes)
        if not moves.equals(first.axes[axis])
    }
    if node.name == "concatenate":
        differing.add(node.params["dimension"])
    if len(differing) != 1:
        return first if len(maps) == 1 else None
    (axis,), join = differing, _concatenated if node.name == "concatenate" else _added
    return first.along(axis, join([other.axes[axis] for other in maps]))


def _moved(node: Node, given: _Map) -> _Map | None:
    params, axes = node.params, [*given.axes]
    if node.name == "slice" and max(params["strides"] or (1,), default=1) == 1:
        shifts = [-start for start in params["start_indices"]]
    elif node.name == "pad" and scalar_of(node.inputs[1]) == 0:
        shifts, _, gaps = zip(*params["padding_config"], strict=True)  # type: ignore[assignment]
        if any(gaps):
            return None
    elif node.op is RESULT:
        split = node.inputs[0].params
        shifts = [0] * len(axes)
        shifts[split["axis"]] = -sum(split["sizes"][: params["index"]])
    elif node.name == "rev":
        for axis in params["dimensions"]:
            axes[axis] = axes[axis]._replace(targets=axes[axis].size - 1 - axes[axis].targets)
        return given._replace(axes=tuple(axes))
    elif node.name == "tile":
        return given._replace(axes=tuple(map(_tiled, axes, params["reps"])))
    else:
        return None
    triples = zip(axes, shifts, node.shape, strict=True)
    return given._replace(
        axes=tuple(m if (by, n) == (0, m.size) else m.shifted(by, n) for m, by, n in triples)
    )


def _halo(sources: np.ndarray) -> Halo | None:
    steps = {*np.diff(sources).tolist()} or {0}
    if len(steps) > 1 or abs(step := steps.pop()) > 1:
        return None
    return Halo(sources.size, int(sources[0]), step) if sources.size else Halo()


def _padded_axis(plain: np.ndarray, padded: np.ndarray, size: int, length: int) -> Any:
    """The axis's halos, if each padded position goes with just one plain one and they lie as
    padding has them."""
    order = np.argsort(padded)
    if not np.array_equal(padded[order], np.arange(length)) or length < size:
        return None
    copied = plain[order]
    for start in np.flatnonzero(
        (copied[: length - size + 1] == 0) & (copied[size - 1 :] == size - 1)
    ):
        before, after = _halo(copied[:start]), _halo(copied[start + size :])
        if before and after and np.array_equal(copied[start : start + size], np.arange(size)):
            return PaddedAxis(size, before, after)
    return None


def _halos(found: _Map, is_folded: bool) -> Halos | None:
    halos = tuple(
        _padded_axis(targets, sources, new, old)
        if is_folded
        else _padded_axis(sources, targets, old, new)
        for (sources, targets, new), old in zip(found.axes, found.source.shape, strict=True)
    )
    return halos if all(halos) and found.shape != found.source.shape else None


def _is_plain(node: Node) -> bool:
    """Edge padding also makes empty arrays, which the other stages leave alone."""
    if not (node.origin.options and node.origin.options.fusion):
        return False
    written: Any = node.origin.equation
    sizes = [n for atom in (*written.invars, *written.outvars) for n in atom.aval.shape]
    return node.origin.is_open or (all(isinstance(n, int) for n in sizes) and 0 in sizes)


class Borders(Stage):
    def applies(self) -> bool:
        self._maps: dict[Node, _Map] = {}
        self._found: dict[Node, tuple[Any, Node, Halos]] = {}
        for node in self.old.nodes:
            is_piece = node.op is RESULT and node.inputs[0].name == "split"
            inputs = node.inputs[0].inputs if is_piece else node.inputs
            is_followed = node.name in _FOLLOWED and any(
                used in self._maps or (used.shape and 0 in used.shape) for used in inputs
            )
            if not (is_piece or is_followed or node.name == "slice") or not _is_plain(node):
                continue
            is_real = jax.numpy.issubdtype(node.dtype, np.floating)
            if not is_real or len(inputs[0].shape) < 3 or not (found := self._follow(node, inputs)):
                continue
            self._maps[node], is_sum = found, node.name.startswith("add")
            if (is_sum or node.name == "concatenate") and (halos := _halos(found, is_sum)):
                self._found[node] = fold_halos if is_sum else add_halos, found.source, halos
        return bool(self._found)

    def _map_of(self, node: Node) -> _Map:
        found = self._maps.get(node)
        if found and found.shape == node.shape:
            return found
        return _Map(node, tuple(map(_unmoved, node.shape)))

    def _follow(self, node: Node, inputs: Sequence[Node]) -> _Map | None:
        if node.name in _RESHAPES:
            return _reshaped(node, self._maps[inputs[0]]) if inputs[0] in self._maps else None
        if node.name == "concatenate":
            return _combined(
                node,
                [self._map_of(used) for used in inputs if used.size] or [self._map_of(inputs[0])],
            )
        if node.name.startswith("add"):
            is_alike = all(used.shape == node.shape for used in inputs)
            return _combined(node, list(map(self._map_of, inputs))) if is_alike else None
        return _moved(node, self._map_of(inputs[0]))

    def visit(self, node: Node) -> Node | None:
        if node not in self._found:
            return None
        op, source, halos = self._found[node]
        self.new.origin = node.origin._replace(is_open=True)
        return self.new.apply(op, [self.made[source]], node.type, halos=halos)
