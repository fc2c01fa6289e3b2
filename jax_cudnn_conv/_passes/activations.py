"""Chooses the values that mixed precision keeps in 16 bits.

Only an activation may be rounded: a large value that is made of the results of products, with
nothing else in it but masks, statistics and parameters for each channel. So the user's float32
data, coordinates and weights stay as they are, and so does whatever they are added to.
"""

import enum

import numpy as np
from jax import lax

from .._conv.problem import Pass, is_default
from .._region import halos, pool_window
from .graph import PASS, POINTWISE, RESULT, VIEWS, Graph, Node, postorder
from .partial_sums import max_windows, sum_anywhere, sum_windows
from .steps import CAST, is_small
from .sums import is_sum
from .views import rearrange

FLOAT32 = np.dtype(np.float32)
_LEAST_ELEMENTS = 1 << 16
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")
_POOLING = (lax.reduce_window_max_p, pool_window.largest, pool_window.winner, max_windows)
_MOVES = (
    *_POOLING, sum_windows, pool_window.spread, pool_window.repeat, halos.add_halos,
    halos.fold_halos, rearrange, lax.concatenate_p, lax.split_p, lax.pad_p, lax.slice_p, lax.rev_p,
)  # fmt: skip


class _Kind(enum.IntEnum):
    """Pointwise work has the last of its inputs' kinds."""

    NEUTRAL = enum.auto()
    ACTIVATION = enum.auto()
    FLOAT32 = enum.auto()


def is_mixed(node: Node) -> bool:
    """Whether the user has asked for mixed precision there."""
    origin = node.origin
    return bool(origin and origin.is_open and origin.options and origin.options.compute_dtype)


def _is_product(node: Node) -> bool:
    return node.op in (PASS, lax.dot_general_p, lax.conv_general_dilated_p)


def is_narrowed(node: Node) -> bool:
    """Whether it is a product whose operands are to be rounded."""
    if not (_is_product(node) and is_mixed(node)):
        return False
    call = node.params.get("call")
    precision = call.problem.precision if call else node.params["precision"]
    return is_default(precision) and all(each.dtype == FLOAT32 for each in (node, *node.inputs))


def _is_reduction(node: Node) -> bool:
    if node.op in (sum_windows, max_windows):
        return node.params["factors"][-1] > 1
    return is_sum(node) or node.op is sum_anywhere or node.name in _REDUCTIONS


def is_move(node: Node) -> bool:
    """Whether it only copies or pools its inputs' elements, and can do so in any dtype."""
    if node.op is RESULT:
        return node.inputs[0].op is lax.split_p
    return (node.op in _MOVES or node.name in VIEWS) and not _is_reduction(node)


def _is_same_everywhere(node: Node) -> bool:
    """A matrix has no positions, and is the same everywhere only if it has one row."""
    if node.shape is None or not is_small(node):
        return False
    return len(node.shape) != 2 or node.shape[0] == 1


def _kind(node: Node, inputs: list[_Kind]) -> _Kind:
    is_mask = node.dtype in (bool, pool_window.WINNER)
    if is_mask or _is_reduction(node) or _is_same_everywhere(node):
        return _Kind.NEUTRAL
    if is_narrowed(node):
        is_weight = node.op is PASS and node.params["call"].pass_ is Pass.WGRAD
        return _Kind.FLOAT32 if is_weight else _Kind.ACTIVATION
    is_count = node.name == CAST and node.inputs[0].dtype.kind in "iu"
    is_made_of_inputs = (node.name in POINTWISE and not is_count) or is_move(node)
    return max(inputs) if is_made_of_inputs else _Kind.FLOAT32


def _leading_to_results(graph: Graph) -> set[Node]:
    """The nodes whose every bit a result may show, as no product or reduction lies between. They
    include the parameters' gradients, and all of an optimiser's arithmetic."""

    def inputs_of(node: Node) -> tuple[Node, ...]:
        is_end = _is_product(node) or _is_reduction(node) or node.dtype == bool
        return () if is_end else node.dependencies

    return set(postorder(graph.roots, inputs_of))


class Activations:
    """`wanted` has the values that some operation reads in 16 bits, and `rounded` those that all
    do."""

    def __init__(self, graph: Graph) -> None:
        self._graph, kinds = graph, dict[Node, _Kind]()
        for node in graph.nodes:
            kinds[node] = _kind(node, [kinds[used] for used in node.inputs])
        self._may_round = {
            node
            for node, kind in kinds.items()
            if kind is _Kind.ACTIVATION and is_mixed(node) and _is_large(node)
        } - _leading_to_results(graph)
        self.wanted = self._find_wanted()
        self.rounded = self._find_rounded()

    def _find_wanted(self) -> set[Node]:
        wanted: set[Node] = set()
        for node in reversed(self._graph.nodes):
            if node in self._may_round and (node.op in _POOLING or node.op is lax.concatenate_p):
                wanted.add(node)
            if is_narrowed(node) or (node in wanted and is_move(node) and is_mixed(node)):
                wanted.update(node.inputs)
        return wanted

    def _find_rounded(self) -> set[Node]:
        """A value that follows from one tensor can be computed again for free. One that joins
        several has to be stored if it is read twice, as in a residual stream and its gradient."""
        rounded: set[Node] = set()
        sources: dict[Node, set[Node]] = {}
        for node in self._graph.nodes:
            tensors = (used for used in node.inputs if used.shape == node.shape)
            own = set[Node]().union(*(sources.get(used, {used}) for used in tensors))
            users = self._graph.users[node]
            is_stored = len(users) > 1 or any(user and is_move(user) for user in users)
            if node in self._may_round and (
                node in self.wanted
                or is_narrowed(node)
                or (is_move(node) and not rounded.isdisjoint(node.inputs))
                or (len(own) > 1 and is_stored)
            ):
                rounded.add(node)
            elif node.name in POINTWISE:
                sources[node] = set([*own][:2])  # Two are as good as more.
        return rounded


def _is_large(node: Node) -> bool:
    whole = node.inputs[0] if node.op is lax.split_p else node
    return whole.dtype == FLOAT32 and whole.size >= _LEAST_ELEMENTS
