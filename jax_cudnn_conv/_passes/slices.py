"""Keeps a window that slides through a loop from reaching the handler in place.

The handler copies a slice that is not aligned. But XLA records a loop's body as a CUDA graph in the
first iteration, whose slice may be aligned, and no copy can be added to that graph afterwards.
"""

import math

from jax import lax

from .._runtime.custom_call import VECTOR_BYTES
from .graph import Graph, Node, Type

_IN_PLACE_BYTES = 256  # XLA passes only slices of a multiple of this in place.


def _may_slide_out_of_alignment(window: Node, whole: Node) -> bool:
    cut = [i for i, size in enumerate(whole.shape) if size != window.shape[i]]
    step = math.prod(window.shape[max(cut, default=-1) + 1 :]) * window.dtype.itemsize
    return window.size * window.dtype.itemsize % _IN_PLACE_BYTES == 0 and step % VECTOR_BYTES != 0


def barrier(graph: Graph, node: Node) -> Node:
    """XLA must store the value, and then read that."""
    return graph.apply(lax.optimization_barrier, [node], Type(node.shape, node.dtype))


def copy(graph: Graph, node: Node, inputs: list[Node]) -> Node:
    """`graph.copy`, which has XLA copy such a window."""
    if not node.is_original or not node.origin.is_open:
        return graph.copy(node, inputs)
    if node.op is lax.dynamic_update_slice_p and _may_slide_out_of_alignment(inputs[1], node):
        inputs[1] = barrier(graph, inputs[1])
    result = graph.copy(node, inputs)
    is_sliding = node.op is lax.dynamic_slice_p and _may_slide_out_of_alignment(node, inputs[0])
    return barrier(graph, result) if is_sliding else result
