"""Nearest upsampling by whole factors: as a gather, or as a broadcast and a reshape."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._conv.problem import Shape
from ..._fusion.prologue import Prologue, repeat
from ..._runtime.findings import Finding
from ..._runtime.options import Options
from ..._sharding.explicit import cuts_of
from ..chain import Source
from ..constants import value_of
from ..graph import Graph, shape_of
from ..matches import Replacement
from ..views import is_reshape, keeps_sharding, resized, space_before

PRIMITIVES = (lax.gather_p,)
_MOST_RESHAPES = 4


class _Upsampling(NamedTuple):
    indices: tuple[int, ...]  # Of its equations, from the last to the first.
    factors: Shape  # For every axis. The first equation's operand may need a reshape to suit them.


def _as_gather(graph: Graph, atom: Any) -> _Upsampling | None:
    if (equation := graph.producer(atom, "gather")) is None:
        return None
    numbers, old, new = (
        equation.params["dimension_numbers"],
        *map(shape_of, (equation.invars[0], atom)),
    )
    if len(numbers.start_index_map) != 1 or len(old) != len(new):
        return None
    (axis,) = numbers.start_index_map
    others = tuple(i for i in range(len(old)) if i != axis)
    along_one_axis = lax.GatherDimensionNumbers(others, (axis,), (axis,))
    if numbers != along_one_axis or any(old[i] != new[i] for i in others):
        return None
    picks = value_of(graph, equation.invars[1])
    if picks is None or not isinstance(old[axis], int) or not 0 < old[axis] < picks.size:
        return None
    factor = picks.size // old[axis]
    is_even = np.array_equal(picks.ravel(), np.arange(old[axis]).repeat(factor))
    if not is_even or cuts_of(equation.invars[0].aval) != cuts_of(atom.aval):
        return None
    factors = tuple(factor if i == axis else 1 for i in range(len(old)))
    return _Upsampling((graph.index_of(atom),), factors)


def _as_broadcast(graph: Graph, atom: Any) -> _Upsampling | None:
    indices, new, wide = [], shape_of(atom), atom
    while (equation := graph.producer(wide, "reshape", "squeeze")) and is_reshape(equation):
        indices.append(graph.index_of(wide))
        wide = equation.invars[0]
        if graph.only_user(wide) is None or len(indices) > _MOST_RESHAPES:
            return None
    if not indices or (equation := graph.producer(wide, "broadcast_in_dim", "tile")) is None:
        return None
    shape = shape_of(wide)
    places = list(equation.params.get("broadcast_dimensions", range(len(shape))))
    had = dict(zip(places, shape_of(equation.invars[0]), strict=True))
    if any(size not in (1, shape[i]) for i, size in had.items()):  # A tile of more than one.
        return None
    factors = [1] * len(new)
    for i in reversed([i for i, size in enumerate(shape) if had.get(i, 1) != size]):
        # The repeats must be the innermost part of an axis, or come right before others that are.
        after = math.prod(shape[i + 1 :])
        axes = [a for a in range(len(new)) if math.prod(new[a + 1 :]) * factors[a] == after]
        axes = [a for a in axes if isinstance(shape[i], int) and isinstance(new[a], int)]
        if not (axes := [a for a in axes if shape[i] and new[a] % (factors[a] * shape[i]) == 0]):
            return None
        factors[axes[-1]] *= shape[i]
    if math.prod(factors) == 1 or places != sorted(places) or 0 in new:
        return None
    small = atom.aval.update(shape=tuple(n // f for n, f in zip(new, factors, strict=True)))
    if not keeps_sharding(equation.invars[0].aval, small):
        return None
    return _Upsampling((*indices, graph.index_of(wide)), tuple(factors))


def _is_resized(graph: Graph, atom: Any) -> bool:
    call = graph.calls.get(graph.index_of(atom))
    return call is not None and call.params["name"] == "_resize"


def precede(graph: Graph, source: Source) -> Source | str | None:
    found = _as_gather(graph, source.atom) or _as_broadcast(graph, source.atom)
    if found is None:
        is_resized = _is_resized(graph, source.atom)
        note = "the resizing before it is not to the nearest by a whole factor"
        return note if is_resized else None
    if any(factor > 1 for axis, factor in enumerate(found.factors) if axis not in source.space):
        return "nearest upsampling: it is not along the layer's spatial axes alone"
    if graph.only_user(source.atom) is None:
        return "nearest upsampling: its result is used elsewhere too"
    factors = tuple(1 if axis is None else found.factors[axis] for axis in source.space)
    prologue = source.prologue.after(Prologue(factors, ((0, 0),) * len(factors)))
    small = tuple(n // f for n, f in zip(shape_of(source.atom), found.factors, strict=True))
    space = space_before(
        shape_of(graph.equations[found.indices[-1]].invars[0]), small, source.space
    )
    views = (lambda x: jnp.reshape(x, resized(small, source.space, x.shape, space)), *source.views)
    return source.before(graph, *found.indices, prologue=prologue, space=space, views=views)


def replace(graph: Graph, index: int, options: Options) -> Replacement | None:
    """Gathers, whose gradient is a scatter, become a broadcast."""
    atom: Any = graph.equations[index].outvars[0]
    indices: list[int] = []
    factors = np.ones(len(shape_of(atom)), int)
    while (not indices or graph.only_user(atom) is not None) and (found := _as_gather(graph, atom)):
        indices, factors = [*found.indices, *indices], factors * found.factors
        atom = graph.equations[indices[0]].invars[0]
    if not indices or not options.fusion or not jnp.issubdtype(atom.aval.dtype, jnp.floating):
        return None
    shapes = f"{atom.aval.dtype} {shape_of(atom)} by {'x'.join(map(str, factors))}"
    finding = Finding("nearest upsampling", shapes, True, "a broadcast, whose gradient is a sum")
    return Replacement(indices, [atom], partial(repeat, factors=tuple(factors.tolist())), finding)
