"""Spares the launch that only casts a 16-bit weight gradient to float32."""

import dataclasses

import numpy as np

from .._conv.plan import gives_float32_for_free
from .graph import PASS, Node, Stage, Type
from .steps import CAST

_FLOAT32 = np.dtype(np.float32)


class WideGradients(Stage):
    """A weight gradient that leaves the program in float32 is never rounded to 16 bits. XLA fuses
    the cast of any other into whatever reads it."""

    def applies(self) -> bool:
        self._casts = set(filter(self._suits, self.old.outputs))
        return bool(self._casts)

    def _suits(self, cast: Node) -> bool:
        source = cast.inputs[0] if cast.inputs else cast
        is_widening = cast.name == CAST and cast.dtype == _FLOAT32 and cast.origin.is_open
        if source.op is not PASS or not is_widening:
            return False
        users = self.old.users
        if (users[source], users[cast]) != ([cast], [None]):
            return False
        return gives_float32_for_free(source.params["call"], source.params["devices"].mode)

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
