"""Has XLA do the arithmetic on a region's sums in fewer kernels.

A group norm adds up a few neighbouring channels. XLA gives each such reduction a kernel of its own,
which takes longer to launch than to run, but it fuses a `reduce_window` with what follows.
"""

import jax
import numpy as np
from jax import lax

from .._conv.problem import Shape
from .graph import Node, Stage, Type
from .partial_sums import cast, sum_windows
from .sums import is_sum

_MOST_TERMS = 64
_WIDE = np.dtype(np.float64)  # So that a group's sum is rounded once, as a channel's is.


def _sum_runs(x: jax.Array, length: int, shape: Shape) -> jax.Array:
    rows = x.reshape(shape[0], -1)
    window, zero = (1, length), np.zeros((), x.dtype)
    return lax.reduce_window(rows, zero, lax.add, window, window, "VALID").reshape(shape)


def _run_length(node: Node) -> int:
    """How many neighbours along the last axis it adds up, if that is all that it does."""
    if node.op is sum_windows:
        *others, last = node.params["factors"]
        return last if max(others, default=1) == 1 else 0
    if node.op is lax.reduce_sum_p and node.origin.is_open:
        shape = node.inputs[0].shape
        return shape[-1] if tuple(node.params["axes"]) == (len(shape) - 1,) else 0
    return 0


class Statistics(Stage):
    def applies(self) -> bool:
        # For each value that is made from sums and is no larger than those, their size.
        sizes: dict[Node, int] = {}
        for node in self.old.nodes:
            if is_sum(node):
                whole = node.inputs[0]
                sizes[node] = whole.shape[0] * whole.shape[-1]
                continue
            own = [sizes.get(used, 0) for used in node.inputs]
            most = sum(own) if node.name == "concatenate" else max(own, default=0)
            if most and node.shape is not None and node.origin.is_open and node.size <= most:
                sizes[node] = most
        self._runs = {
            node
            for node in sizes
            if 1 < _run_length(node) <= _MOST_TERMS and node.shape and node.dtype == np.float32
        }
        return bool(self._runs)

    def visit(self, node: Node) -> Node | None:
        if node not in self._runs:
            return None
        terms = cast(self.new, self.made[node.inputs[0]], _WIDE)
        settings = {"length": _run_length(node), "shape": node.shape}
        total = self.new.apply(_sum_runs, [terms], Type(node.shape, _WIDE), **settings)
        return cast(self.new, total, node.dtype)
