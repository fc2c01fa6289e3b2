"""For the option `compute_dtype`: runs float32 products on bfloat16 operands, and rounds the large
activations between them.

All other arithmetic stays in float32. A rounded value is cast down and up again, so that the later
stages find a 16-bit tensor to store.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from .._conv.plan import gives_float32_for_free
from .activations import FLOAT32, Activations, is_mixed, is_move, is_narrowed
from .graph import PASS, RESULT, Node, Stage, Type
from .partial_sums import cast

_BFLOAT16 = np.dtype(jnp.bfloat16)


def _product(a: jax.Array, b: jax.Array, primitive: Primitive, params: Any) -> jax.Array:
    """An exported program may run on a CPU too, where XLA has few products of 16-bit operands."""
    bind = partial(primitive.bind, **dict(params))

    def in_float32(a: jax.Array, b: jax.Array) -> jax.Array:
        result = bind(a.astype(FLOAT32), b.astype(FLOAT32), preferred_element_type=FLOAT32)
        return result.astype(bind.keywords["preferred_element_type"])

    return jax.lax.platform_dependent(a, b, cuda=bind, default=in_float32)


class MixedPrecision(Stage):
    def applies(self) -> bool:
        if not any(map(is_narrowed, self.old.nodes)):
            return False
        self._activations = Activations(self.old)
        self._narrow: dict[Node, Node] = {}
        return True

    def _narrowed(self, node: Node) -> Node:
        if node in self._narrow:
            return self._narrow[node]
        made = self.made[node]
        return cast(self.new, made, _BFLOAT16) if made.dtype == FLOAT32 else made

    def _like(self, node: Node, op: Any, type_: Any, **params: Any) -> Node:
        new = self.new.apply(op, list(map(self._narrowed, node.inputs)), type_, **params)
        new.anchor, new.note = node.anchor, node.note
        return new

    def _multiplied(self, node: Node) -> Node:
        if node.op is not PASS:
            dtype = _BFLOAT16 if node in self._activations.rounded else FLOAT32
            params = node.params | {"preferred_element_type": dtype, "out_sharding": None}
            type_ = Type(node.shape, dtype)
            return self._like(node, _product, type_, primitive=node.op, params=(*params.items(),))
        call = dataclasses.replace(node.params["call"], operand_dtype=_BFLOAT16, dtype=_BFLOAT16)
        devices = node.params["devices"]
        if gives_float32_for_free(call, devices.mode):
            call = dataclasses.replace(call, dtype=FLOAT32)
        return self._like(node, PASS, Type(node.shape, call.dtype), call=call, devices=devices)

    def _moved(self, node: Node) -> Node:
        if isinstance(node.type, list):
            types = [Type(piece.shape, _BFLOAT16) for piece in node.type]
            return self._like(node, node.op, types, **node.params)
        return self._like(node, node.op, Type(node.shape, _BFLOAT16), **node.params)

    def visit(self, node: Node) -> Node | None:
        is_rounded = node in self._activations.rounded
        if is_narrowed(node):
            result = self._multiplied(node)
            self._narrow[node] = cast(self.new, result, _BFLOAT16)
            return cast(self.new, result, FLOAT32)
        if not (is_rounded or node in self._activations.wanted) or not is_mixed(node):
            return None
        is_float = (node.inputs[0] if isinstance(node.type, list) else node).dtype == FLOAT32
        has_source = node.op is not RESULT or node.inputs[0] in self._narrow
        if is_move(node) and is_float and has_source:
            self._narrow[node] = self._moved(node)
        elif is_rounded:
            self._narrow[node] = cast(self.new, self.copy(node), _BFLOAT16)
        has_value = is_rounded and not isinstance(node.type, list)
        return cast(self.new, self._narrow[node], FLOAT32) if has_value else None
