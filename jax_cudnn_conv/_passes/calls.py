"""Makes the graph in which each group of nodes is one call."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from .._conv.pieces import Pieces
from .._conv.problem import Shape
from .._region.primitive import FUSED, Fused, packed
from .._region.region import Region
from .concatenations import Concatenations
from .graph import INPUT, LITERAL, POINTWISE, RESULT, Graph, Node, Type, postorder
from .groups import Group, Grouping
from .notes import Joined
from .partial_sums import small_type
from .slices import barrier
from .sums import position_moments
from .wording import in_words


def _recompute(
    *operands: jax.Array, region: Region, shape: Shape, apart: Any, pieces: Pieces
) -> jax.Array:
    # Without the barrier, XLA would share float32 intermediates with other uses, and store them.
    held = dict(zip(apart, lax.optimization_barrier([operands[i] for i in apart]), strict=True))
    arrays = pieces.joined([held.get(i, array) for i, array in enumerate(operands)])
    return region.evaluate(shape, packed(region, shape, arrays))[0]


def _over_examples(sums: jax.Array) -> jax.Array:
    return sums.sum(0, keepdims=True)


def _in_words(pieces: Pieces) -> list[str]:
    return [name for name, has in zip(("concatenation", "split"), pieces, strict=True) if has]


class _Calls:
    def __init__(self, fusion: Grouping, is_exported: bool) -> None:
        self._fusion, self._new, old = fusion, Graph(), fusion.graph
        self._needed = postorder(old.roots, self._inputs)
        self._readers: dict[Node, set[Group | Node | None]] = collections.defaultdict(set)
        for node in self._needed:
            for used in self._inputs(node):
                self._readers[used].add(fusion.groups.get(node, node))
        for node in old.outputs:
            self._readers[node].add(None)
        # An exported program may run on a GPU whose kernels take no pieces.
        self._concatenations = Concatenations({} if is_exported else self._readers)

    def _inputs(self, node: Node) -> Sequence[Node]:
        group = self._fusion.groups.get(node)
        return group.inputs if group else node.dependencies

    def run(self) -> Graph:
        groups, storage, new = self._fusion.groups, self._fusion.storage, self._new
        made: dict[Node, Any] = {}
        for node in postorder(sorted(self._needed, key=lambda node: node.number), self._inputs):
            if node in made:
                continue
            new.origin = node.origin
            if node in groups:
                made |= self._call(groups[node], [made[used] for used in groups[node].inputs])
            elif node.op is RESULT and isinstance(made[node.inputs[0]], list):
                made[node] = made[node.inputs[0]][node.params["index"]]
            else:
                made[node] = new.copy(node, [made[used] for used in node.inputs])
            if node in storage.stored and self._needs_a_barrier(node):
                made[node] = barrier(new, made[node])
        new.outputs = [made[node] for node in self._fusion.graph.outputs]
        return new

    def _needs_a_barrier(self, node: Node) -> bool:
        """Whether a stored value needs a barrier. XLA would otherwise make it again for some of its
        readers. It would work out a whole chain of residuals anew for each block, unrounded, and
        keep the pieces of a concatenation in memory beside it."""
        readers, steps = self._readers[node], self._fusion.storage.steps
        if group := self._fusion.groups.get(node):  # Our own calls store their results anyway.
            is_chained = any(isinstance(r, Group) and r.is_for_xla for r in readers)
            return group.is_for_xla and (is_chained or node in self._fusion.storage.compared)
        if node in self._concatenations.unmade:
            return False
        if node.name == "concatenate":
            return any(user and user.name in POINTWISE for user in self._fusion.graph.users[node])
        is_operand = any(isinstance(r, Group) and node in r.operands for r in readers)
        return node in steps and (is_operand or node in self._fusion.storage.compared)

    def _in_place(self, group: Group, region: Region) -> Region:
        """The last store can take the memory of an operand that it is the last to read, unless it
        is the pass's result."""
        if len(group.stores) < 1 + bool(group.source) or group.stores[-1].shape != group.shape:
            return region
        last = group.stores[-1]
        inside = {*group.built.computed} if group.built else set()
        read = postorder([last], lambda node: node.inputs if node in inside else ())
        for i, node in enumerate(group.operands):
            is_free = self._readers[node] == {group} and group.inputs.count(node) == 1
            is_free &= node not in self._concatenations.unmade
            is_alike = (node.shape, node.dtype) == (last.shape, last.dtype)
            if is_free and is_alike and node in read and node.op not in (INPUT, LITERAL):
                return dataclasses.replace(region, overwrites=i)
        return region

    def _call(self, group: Group, inputs: list[Node]) -> dict[Node, Any]:
        new, source, built = self._new, group.source, group.built
        types = [Type(node.shape, node.dtype) for node in group.stores]
        split = self._concatenations.split_of(group)
        pieces = self._concatenations.pieces_of(group, split)
        places = [*range(len(inputs)), *(place for place, _ in pieces.operands)]
        for place, _ in pieces.operands:
            inputs[place], second = inputs[place].inputs
            inputs.append(second)
        if built and group.is_for_xla:
            summed = (built.operands[place] in self._fusion.summed for place in places)
            settings: dict[str, Any] = {
                "region": built.region,
                "shape": group.shape,
                "apart": tuple(i for i, is_summed in enumerate(summed) if is_summed),
                "pieces": pieces,
            }
            return {group.stores[0]: new.apply(_recompute, inputs, types[0], **settings)}

        lead, region, starts = source or (*group.sums, *group.stores)[0], None, []
        if built:
            region = self._in_place(group, built.region)
            whole = Type(group.shape, region.dtype)
            for taken in region.sums:
                starts.append(len(types))
                types += [small_type(whole, region.by_example)] * (1 + 2 * taken.takes_moments)
        if split:
            types[0], second = split.type
            types.append(second)
        call, new.origin = lead.params.get("call"), lead.origin
        options, devices = (
            (call.options, lead.params["devices"]) if call else (group.options, group.devices)
        )
        assert options is not None
        assert devices is not None
        fused = Fused(call, region, options, group.shape, devices, pieces)
        node, note = new.apply(FUSED, inputs, types, fused=fused), (call and lead.note) or Joined()
        node.note = note._replace(
            taken_in=(*note.taken_in, *_in_words(pieces)),
            not_joined=(*note.not_joined, *filter(None, [group.not_joined])),
            epilogue=in_words(built, source) if built else "",
        )

        results = new.results(node)
        made: dict[Node, Any] = dict(zip(group.stores, results, strict=False))
        if split:
            made[split] = [results[0], results[-1]]
        for total, place in zip(group.sums, built.places if built else (), strict=True):
            own = results[starts[place] :]
            if total.op is position_moments:
                made[total] = own
            elif own[0].shape == total.shape:
                made[total] = own[0]
            else:
                made[total] = new.apply(_over_examples, own[:1], total.type)
        return made


def as_calls(fusion: Grouping, is_exported: bool) -> Graph:
    return _Calls(fusion, is_exported).run()
