"""Finds the concatenations and splits along the channels that need no copy, because the calls
beside them read or write the two pieces where they lie."""

import functools
from collections.abc import Mapping

from .._conv.pieces import Pieces
from .._region.select import plan_in_pieces
from .._sharding.mode import Mode
from .graph import Node
from .groups import Group
from .steps import is_along_channels, is_small, is_step

Readers = Mapping[Node, set[Group | Node | None]]  # None stands for the program's results.


def _has_two_pieces(node: Node, name: str) -> bool:
    if not is_along_channels(node, name):
        return False
    pieces = node.type if name == "split" else node.inputs
    return len(pieces) == 2 and all(p.shape[-1] for p in pieces) and not is_small(node.inputs[0])


class Concatenations:
    def __init__(self, readers: Readers) -> None:
        self._readers = readers
        self._plan = functools.cache(plan_in_pieces)  # A model repeats its layers.
        # If one reader needed a copy, the pieces would only lie in memory beside that.
        self.unmade = {
            node
            for node, own in readers.items()
            if _has_two_pieces(node, "concatenate") and all(self._reads(r, node) for r in own)
        }

    def _takes(self, group: Group, pieces: Pieces) -> bool:
        if not group.source or group.source.params["devices"].mode is not Mode.WHOLE:
            return False
        region = group.built and group.built.region
        return self._plan(group.source.params["call"], region, pieces) is not None

    def _reads(self, reader: Group | Node | None, joined: Node) -> bool:
        """Whether that reader can do with the pieces. XLA fuses them into its pointwise work."""
        if not isinstance(reader, Group):
            return reader is not None and is_step(reader)
        if reader.is_for_xla:
            return True
        # A region may have only one operand in pieces.
        first = next((n for n in reader.operands if _has_two_pieces(n, "concatenate")), joined)
        pieces = _of_operands(reader, {joined})
        return (joined is first or joined not in reader.operands) and self._takes(reader, pieces)

    def split_of(self, group: Group) -> Node | None:
        """The split of the group's first store, if its call can write those pieces instead."""
        readers = self._readers.get(group.stores[0], ()) if group.source else ()
        split = next(iter(readers)) if len(readers) == 1 else None
        if not isinstance(split, Node) or not _has_two_pieces(split, "split"):
            return None
        return split if self._takes(group, Pieces(result=split.type[0].shape[-1])) else None

    def pieces_of(self, group: Group, split: Node | None) -> Pieces:
        """`split` is what `split_of` gave for the group."""
        result = split.type[0].shape[-1] if split else 0
        return _of_operands(group, self.unmade)._replace(result=result)


def _of_operands(group: Group, joined: set[Node]) -> Pieces:
    places = ((place, node) for place, node in enumerate(group.inputs) if node in joined)
    return Pieces(tuple((place, node.inputs[0].shape[-1]) for place, node in places))
