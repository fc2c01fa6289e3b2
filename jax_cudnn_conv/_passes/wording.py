"""A region in words, for `explain`."""

from .building import Built
from .graph import Node
from .steps import CAST, narrowest

_MOST_EQUATIONS = 12  # A larger function is more likely a block than an activation.


def _word(node: Node, built: Built, source: Node | None) -> str:
    around = source.origin.calls if source else ()
    for call in node.origin.calls:
        name = str(call.params.get("name", "")).strip("_")
        is_small = name.isidentifier() and len(call.params["jaxpr"].eqns) <= _MOST_EQUATIONS
        if is_small and all(call is not other for other in around):
            return name
    terms = [used for used in map(narrowest, node.inputs) if used in built.operands]
    if node.name not in ("add", "add_any") or not terms or not terms[0].shape:
        return "" if node.name == CAST else node.name.removesuffix("_any")
    if terms[0].shape == node.shape:
        return "residual"
    return "bias for each example" if terms[0].shape[0] > 1 else "bias"


def in_words(built: Built, source: Node | None) -> str:
    """Names each operation once, by the function that the user called, where it has one."""
    words = [_word(node, built, source) for node in built.computed]
    words += ["moments" if total.takes_moments else "sums" for total in built.region.sums]
    return ", ".join(dict.fromkeys(filter(None, words)))
