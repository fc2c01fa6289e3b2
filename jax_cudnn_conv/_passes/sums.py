"""Restates sums over positions, so that fewer are left and none waits for another.

- A factor that is the same at every position moves out of its sum.
- A sum of x - m, or of its square, follows from x's moments, which need not wait for m.
- The sums of tensors that are concatenated along the channels are those of each, and the sums of a
  piece of a pass's result are a piece of the result's.

None of these adds a rounding that cancellation could magnify.
"""

import collections
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._conv.pieces import Pieces
from .._region.region import DTYPES, moments, wide_dtype
from .._region.select import plan_in_pieces
from .._sharding.mode import Mode
from .graph import PASS, RESULT, Graph, Node, Stage, Type
from .partial_sums import cast, position_sums, small_type
from .steps import CAST, is_along_channels, is_step, last_step, narrowest, whole_inputs

_MOST_STEPS = 16  # That are looked through from one sum.

Scales = tuple[tuple[Node | None, int], ...]  # Each is multiplied by, or divided by. None is -1.


def position_moments(x: jax.Array, by_example: bool, **_: Any) -> list[jax.Array]:
    return moments(x.astype(wide_dtype(x.dtype)), range(by_example, x.ndim - 1))


def is_sum(node: Node) -> bool:
    return node.op in (position_sums, position_moments)


def depths(graph: Graph) -> dict[Node, int]:
    """How many passes and sums each node waits for, one after another."""
    depth: dict[Node, int] = {}
    for node in graph.nodes:
        own = node.op is PASS or is_sum(node)
        depth[node] = max(map(depth.__getitem__, node.inputs), default=0) + own
    return depth


def _about(*arrays: jax.Array, power: int, count: int) -> jax.Array:
    """The sum of a power of x - m, from x's moments and m."""
    mean, variance, remainder, *centre = arrays
    if not centre:
        return count * (mean + remainder)
    distance = mean - centre[0].astype(mean.dtype) + remainder
    return count * (distance if power == 1 else variance + jnp.square(distance))


def _scaled(total: jax.Array, *scales: jax.Array, powers: Any, sign: int, shape: Any) -> jax.Array:
    for scale, power in zip(scales, powers, strict=True):
        scale = scale.astype(total.dtype)
        # Infinite terms of both signs would have made a NaN.
        is_infinite = lax.eq(lax.abs(scale), lax.full_like(scale, jnp.inf if power > 0 else 0))
        scale = lax.select(is_infinite, lax.full_like(scale, jnp.nan), scale)
        total = (lax.mul if power > 0 else lax.div)(total, scale)
    total = total if sign > 0 else lax.neg(total)
    return total if total.shape == shape else total.sum(0, keepdims=True)


def _channels(total: jax.Array, start: int, stop: int) -> jax.Array:
    return lax.slice_in_dim(total, start, stop, axis=-1)


class _Product(NamedTuple):
    """What a sum adds up."""

    factors: tuple[Node, ...]
    scales: Scales
    centre: Node | None = None  # What is taken off each factor, of which there is then one kind.


def _has_rows(node: Node | None) -> bool:
    return bool(node and node.shape and node.shape[0] > 1)


class Sums(Stage):
    def applies(self) -> bool:
        sums = [node for node in self.old.nodes if node.op is position_sums]
        self._depth = depths(self.old) if sums else {}
        self._centred: set[Node] = set()
        self._products = {node: self._product(node.inputs[0]) for node in sums}
        self._centred = {each.factors[0] for each in self._products.values() if each.centre}
        if self._centred:  # The other sums of those tensors can share their moments.
            self._products = {node: self._product(node.inputs[0]) for node in sums}
        self._alike = collections.defaultdict(list)
        for node, product in self._products.items():
            self._alike[self._key(product)].append(node)
        self._hosts = {last_step(self.old, n): n for n in self.old.nodes if sums and n.op is PASS}
        self._totals: dict[Any, list[Node]] = {}
        return bool(sums)

    def _key(self, product: _Product) -> Any:
        first = product.factors[0]
        is_moment = product.centre or (product.factors == (first,) and first in self._centred)
        return first if is_moment else product.factors

    def _is_transparent(self, node: Node) -> bool:
        """If anything else reads the value, its sums must be of those very numbers."""
        users = self.old.users[node]
        return (
            is_step(node)
            and node not in self._centred
            and all(user and (is_sum(user) or is_step(user)) for user in users)
        )

    def _unscaled(self, node: Node) -> tuple[Node, Scales]:
        scales: list[tuple[Node | None, int]] = []
        for _ in range(_MOST_STEPS):
            node = narrowest(node)
            if not self._is_transparent(node) or len(whole := whole_inputs(node)) != 1:
                break
            if node.name == "mul" or (node.name == "div" and whole[0] is node.inputs[0]):
                (scale,) = (used for used in node.inputs if used is not whole[0])
                scales.append((scale, 1 if node.name == "mul" else -1))
            elif node.name == "neg":
                scales.append((None, 1))
            elif node.name != CAST or whole[0].dtype.name not in DTYPES or node.dtype == bool:
                break
            node = whole[0]
        return node, tuple(scales)

    def _product(self, terms: Node) -> _Product:
        node, scales = self._unscaled(terms)
        factors = [node]
        is_square = node.name == "square" or (node.name == "integer_pow" and node.params["y"] == 2)
        is_product = is_square or (node.name == "mul" and len(whole_inputs(node)) == 2)
        if is_product and self._is_transparent(node) and self.old.only_user(node):
            sides = [self._unscaled(used) for used in node.inputs * (1 + is_square)]
            factors = sorted((factor for factor, _ in sides), key=lambda factor: factor.number)
            scales += sides[0][1] + sides[1][1]
        first = factors[0]
        if first is factors[-1] and first.name == "sub" and is_step(first):
            whole = whole_inputs(first)
            centre = next((used for used in first.inputs if used not in whole), None)
            if centre and self._depth[centre] > self._depth[whole[0]]:
                signs = ((None, 1),) * len(factors) if centre is first.inputs[0] else ()
                return _Product((narrowest(whole[0]),) * len(factors), scales + signs, centre)
        return _Product(tuple(factors), scales)

    def _is_joined_for_steps(self, node: Node) -> bool:
        """Whether it is a concatenation along the channels that pointwise work reads. The pieces
        of any other need not lie in memory by themselves."""
        is_joined = is_along_channels(node, "concatenate")
        return is_joined and any(user and is_step(user) for user in self.old.users[node])

    def _is_piece_of_an_epilogue(self, node: Node) -> bool:
        """Whether it is split off a tensor that a pass can make, and store in those pieces."""
        if node.op is not RESULT or not is_along_channels(split := node.inputs[0], "split"):
            return False
        source = self._hosts.get(split.inputs[0])
        if not source or source.params["devices"].mode is not Mode.WHOLE or len(split.type) != 2:
            return False
        first = split.type[0].shape[-1]
        is_cut = 0 < first < source.shape[-1]
        return is_cut and bool(plan_in_pieces(source.params["call"], None, Pieces(result=first)))

    def _total(self, op: Any, factors: tuple[Node, ...], params: dict[str, Any]) -> list[Node]:
        key = (op, factors, *params.items())
        if key in self._totals:
            return self._totals[key]
        first, graph = factors[0], self.new
        type_, last = small_type(first, params["by_example"]), len(first.shape) - 1
        if first is factors[-1] and self._is_joined_for_steps(first):
            pieces = [self._total(op, (narrowest(p),) * len(factors), params) for p in first.inputs]
            results = [
                graph.apply(lax.concatenate_p, each, type_, dimension=last)
                for each in zip(*pieces, strict=True)
            ]
        elif first is factors[-1] and self._is_piece_of_an_epilogue(first):
            split, index = first.inputs[0], first.params["index"]
            start = index * split.type[0].shape[-1]
            results = [
                graph.apply(_channels, [total], type_, start=start, stop=start + first.shape[-1])
                for total in self._total(op, split.inputs * len(factors), params)
            ]
        else:
            inputs, has_several = [self.made[factor] for factor in factors], op is position_moments
            total = graph.apply(op, inputs, [type_] * 3 if has_several else type_, **params)
            results = graph.results(total) if has_several else [total]
        self._totals[key] = results
        return results

    def visit(self, node: Node) -> Node | None:
        if node not in self._products:
            return None
        factors, scales, centre = product = self._products[node]
        key = self._key(product)
        alike, depth = self._alike[key], max(self._depth[factor] for factor in factors)
        is_late = any(scale and self._depth[scale] > depth for scale, _ in scales)
        if len(alike) == 1 and isinstance(key, tuple) and scales and not is_late:
            return None
        by_example = any(
            other.params["by_example"]
            or _has_rows(self._products[other].centre)
            or any(_has_rows(scale) for scale, _ in self._products[other].scales)
            for other in alike
        )
        params = node.params | {"by_example": by_example}
        if isinstance(key, tuple):
            (total,) = self._total(position_sums, factors, params)
        else:
            taken = self._total(position_moments, (key,), params)
            if centre:
                inputs = [*taken, self.made[centre]]
            else:  # The mean's remainder counts only in float64. The sum is then rounded just once.
                inputs = [cast(self.new, each, np.dtype(np.float64)) for each in taken]
            count = math.prod(key.shape[by_example:-1])
            total = self.new.apply(_about, inputs, inputs[0].type, power=len(factors), count=count)
            total = cast(self.new, total, taken[0].dtype)
        if not scales and total.shape == node.shape:
            return total
        return self.new.apply(
            _scaled,
            [total, *(self.made[scale] for scale, _ in scales if scale)],
            Type(node.shape, node.dtype),
            powers=tuple(power for scale, power in scales if scale),
            sign=(-1) ** sum(scale is None for scale, _ in scales),
            shape=node.shape,
        )
