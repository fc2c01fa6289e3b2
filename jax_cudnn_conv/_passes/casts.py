"""Spares the launches that only cast a weight, a bias or a weight's gradient.

In mixed precision each layer has up to three of them, which take longer to start than to run.
"""

import dataclasses
import itertools
import math

import jax
import numpy as np
from jax import lax

from .._conv.plan import gives_float32_for_free
from .._conv.problem import Pass, Shape
from .._region.primitive import FUSED
from .._sharding.mode import Mode
from .graph import INPUT, PASS, Node, Stage, Type
from .slices import IN_PLACE_BYTES
from .steps import CAST
from .views import is_reshape

_FLOAT32 = np.dtype(np.float32)
# Beyond these, a cast is faster in a kernel of its own, and XLA splits a fusion.
_MOST_ELEMENTS, _MOST_IN_A_BATCH, _LEAST_IN_A_BATCH = 1 << 18, 48, 4


def _is_cast(node: Node, source: np.dtype, result: np.dtype) -> bool:
    if node.name != CAST or not node.origin.is_open:
        return False
    return (node.inputs[0].dtype, node.dtype) == (source, result)


class WideGradients(Stage):
    """A weight gradient that leaves the program in float32 is never rounded to 16 bits. XLA fuses
    the cast of any other into whatever reads it."""

    def applies(self) -> bool:
        self._casts = set(filter(self._suits, self.old.outputs))
        return bool(self._casts)

    def _suits(self, cast: Node) -> bool:
        source = cast.inputs[0] if cast.inputs else cast
        if source.op is not PASS or not _is_cast(cast, source.dtype, _FLOAT32):
            return False
        call, users = source.params["call"], self.old.users
        return (
            call.pass_ is Pass.WGRAD
            and (users[source], users[cast]) == ([cast], [None])
            and source.params["devices"].mode is Mode.WHOLE
            and gives_float32_for_free(call)
        )

    def visit(self, node: Node) -> Node | None:
        if node not in self._casts:
            return None
        (source,) = node.inputs
        self.new.origin = source.origin
        params = source.params | {
            "call": dataclasses.replace(source.params["call"], dtype=_FLOAT32)
        }
        inputs = [self.made[used] for used in source.inputs]
        result = self.new.apply(PASS, inputs, Type(node.shape, _FLOAT32), **params)
        result.note = source.note
        return result


def _cast_together(*arrays: jax.Array, dtype: np.dtype) -> jax.Array:
    # Without the barrier, XLA would see through the concatenation.
    return lax.optimization_barrier(lax.concatenate([a.astype(dtype).ravel() for a in arrays], 0))


def _piece(together: jax.Array, start: int, shape: Shape) -> jax.Array:
    return lax.slice_in_dim(together, start, start + math.prod(shape)).reshape(shape)


class BatchedCasts(Stage):
    """Casts many small parameters in one kernel, into one buffer. XLA passes the handler slices of
    that where they lie."""

    def applies(self) -> bool:
        self._batches: dict[Node, list[Node]] = {}
        for dtype in map(np.dtype, ("bfloat16", "float16")):
            casts = [n for n in self.old.nodes if _is_cast(n, _FLOAT32, dtype) and self._suits(n)]
            for start in range(0, len(casts), _MOST_IN_A_BATCH):
                if len(batch := casts[start : start + _MOST_IN_A_BATCH]) >= _LEAST_IN_A_BATCH:
                    self._batches |= dict.fromkeys(batch, batch)
        return bool(self._batches)

    def _suits(self, cast: Node) -> bool:
        is_small = (
            cast.size <= _MOST_ELEMENTS and cast.size * cast.dtype.itemsize % IN_PLACE_BYTES == 0
        )
        return is_small and cast.inputs[0].op is INPUT and self._goes_to_the_handler(cast)

    def _goes_to_the_handler(self, node: Node) -> bool:
        return all(
            user.params["fused"].devices.mode is Mode.WHOLE
            if user and user.op is FUSED
            else user and is_reshape(user) and self._goes_to_the_handler(user)
            for user in self.old.users[node]
        )

    def visit(self, node: Node) -> Node | None:
        if not (batch := self._batches.get(node)):
            return None
        *starts, size = itertools.accumulate((cast.size for cast in batch), initial=0)
        inputs = [self.made[cast.inputs[0]] for cast in batch]
        together = self.new.apply(
            _cast_together, inputs, Type((size,), node.dtype), dtype=node.dtype
        )
        place = {"start": starts[batch.index(node)], "shape": node.shape}
        return self.new.apply(_piece, [together], Type(node.shape, node.dtype), **place)
