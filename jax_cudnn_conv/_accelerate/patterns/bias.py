"""A sum with one value for each channel, and perhaps for each example too."""

from ..affine import Shift
from ..chain import Chain
from ..graph import Graph
from ..terms import find_combination, unbroadcast


def join(graph: Graph, chain: Chain) -> Chain | str | None:
    if (found := find_combination(graph, chain, "add", "sub")) is None:
        return None
    term, shape = unbroadcast(graph, found.term), chain.aval.shape
    axes: tuple[int, ...] = (chain.channel_axis,)
    if not {*term.axes} <= {*axes}:
        axes = (*(chain.batch_axes or ()), *axes)
        is_whole = len(term.axes) == sum(size != 1 for size in shape)
        if is_whole or not {*term.axes} <= {*axes}:
            return None
    if not term.axes and shape[chain.channel_axis] != 1 and not chain.shifts:
        return None  # XLA adds a lone number at no cost, in whatever reads the result.
    is_weak = chain.aval.weak_type and bool(chain.shifts)
    if obstacle := found.obstacle or ("it is weakly typed" if is_weak else ""):
        return f"a bias: {obstacle}"
    step = Shift(found.operation, term, shape, axes)
    return chain.extended(graph, found.equation, shifts=(*chain.shifts, step))
