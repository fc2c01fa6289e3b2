"""A sum with an array of the result's shape."""

from ..chain import Chain
from ..graph import Graph, shape_of
from ..terms import find_combination


def join(graph: Graph, chain: Chain) -> Chain | str | None:
    if (found := find_combination(graph, chain, "add")) is None:
        return None
    term = found.term
    if chain.residual is not None and graph.only_user(chain.result) is None:
        return None  # The next skip connection starts here.
    # XLA never stores a broadcast, but would have to for our call.
    if shape_of(term) != chain.aval.shape or graph.producer(term, "broadcast_in_dim"):
        return "what is added has neither one value for each channel, nor one for each element"
    if obstacle := found.obstacle or ("" if chain.residual is None else "it has one already"):
        return f"a residual: {obstacle}"
    # Nor does it store a cast, which the call can do itself.
    if chain.widened_from is not None and (source := graph.producer(term, "convert_element_type")):
        narrow = source.invars[0]
        term = narrow if narrow.aval == term.aval.update(dtype=chain.widened_from) else term
    return chain.extended(graph, found.equation, residual=term)
