"""Joins the steps and sums of one level into regions that go by cells."""

from collections.abc import Iterable, Sequence

import numpy as np

from .._region.pool_window import WINNER
from .graph import Node, postorder
from .groups import Group, Grouping
from .steps import is_small
from .storage import Level


class _CellGroups:
    """Each of its groups needs only those before it, so none can come to need its own result."""

    def __init__(self, grouping: Grouping, level: Level) -> None:
        self._grouping, self._level = grouping, level
        self.groups: list[Group] = []
        self.needed: set[Node] = set()  # What they read, and all of this level that leads to it.

    def take(self, stores: list[Node], sums: list[Node]) -> None:
        if not (apart := self._grouping.build(stores, sums)):
            return
        reads = [used for used in apart.operands if not is_small(used)]
        group = self._join(stores, sums, {*reads})
        if not group and apart.region.goes_by_cells:
            # It also makes what is stored on the way, unless something else does.
            taken = self.needed.union(*(each.stores for each in self.groups))
            before = [n for n in self._grouping.ancestors(self._level, reads) if n in reads]
            before = [node for node in before if node not in taken]
            group = self._fitted([*before, *stores], sums) or self._fitted(stores, sums)
            self.groups += filter(None, [group])
        self.needed.update(self._sources(group.tensors) if group else ())

    def _join(self, stores: list[Node], sums: list[Node], reads: set[Node]) -> Group | None:
        """Adds them to the last group that has one of the tensors which they read."""
        later: set[Node] = set()
        for place, group in reversed([*enumerate(self.groups)]):
            later.update(group.stores)
            if reads.isdisjoint((*group.tensors, *group.stores)):
                continue
            both = self._fitted([*group.stores, *stores], [*group.sums, *sums])
            if both and later.isdisjoint(self._sources(both.tensors)):
                self.groups[place] = both
                return both
        return None

    def _sources(self, nodes: Iterable[Node]) -> list[Node]:
        level = self._grouping.storage.level
        return postorder(nodes, lambda node: node.inputs if level[node] == self._level else ())

    def _fitted(self, stores: Sequence[Node], sums: Sequence[Node]) -> Group | None:
        grouping, dtypes = self._grouping, {node.dtype for node in stores} - {WINNER}
        if len(dtypes) > 1 or np.dtype(bool) in dtypes:
            return None
        group = grouping.fitted(None, stores, sums, by_cells=True)
        computed = group.built.computed if group and group.built else ()
        lead = next((node for node in computed if node in grouping.cells.steps), None)
        return grouping.in_own_kernel(group, lead) if lead else None


def take_cells(grouping: Grouping, level: Level, sums: Sequence[Node]) -> set[Node]:
    """Returns the nodes that the new groups need and do not make."""
    storage, found = grouping.storage, _CellGroups(grouping, level)
    if storage.cellwise.isdisjoint(storage.by_level[level]):
        return set()
    for node in storage.by_level[level]:
        if node in sums:
            found.take([], [node])
        elif node in storage.steps and not storage.is_recomputed(node):
            found.take([node], [])
    for group in found.groups:
        grouping.add(group)
    for node in storage.cellwise.intersection(storage.by_level[level]):
        if node not in grouping.groups and node not in found.needed:
            storage.release(node)
    return found.needed
