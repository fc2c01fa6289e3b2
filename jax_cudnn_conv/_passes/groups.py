"""The nodes that one call makes, and the record of which group makes each node."""

import dataclasses
from collections.abc import Iterable, Sequence

from .._conv.problem import Shape
from .._region.primitive import Devices
from .._region.select import separate_call
from .._runtime.options import Options
from .building import Built, build
from .cells import Cells
from .graph import POINTWISE, Graph, Node, postorder
from .steps import is_small
from .storage import Level, Storage
from .sums import position_moments


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    source: Node | None  # Its pass.
    stores: Sequence[Node]
    sums: Sequence[Node] = ()
    built: Built | None = None
    not_joined: str = ""
    # These two are set if it has a kernel of its own.
    options: Options | None = None
    devices: Devices | None = None

    @property
    def is_for_xla(self) -> bool:
        return not (self.source or self.options)

    @property
    def shape(self) -> Shape:
        return self.built.shape if self.built else self.stores[0].shape

    @property
    def operands(self) -> list[Node]:
        return self.built.operands if self.built else []

    @property
    def tensors(self) -> list[Node]:
        """The operands that differ by position."""
        return [node for node in self.operands if node.shape == self.shape or not is_small(node)]

    @property
    def inputs(self) -> list[Node]:
        return [*(self.source.inputs if self.source else ()), *self.operands]


class Grouping:
    """`groups` has the group of each node that one makes. XLA gets the others as they are."""

    def __init__(self, graph: Graph, cells: Cells) -> None:
        self.graph, self.cells, self.storage = graph, cells, Storage(graph, cells)
        self.groups: dict[Node, Group] = {}
        self.summed: set[Node] = set()  # The tensors of the groups that take sums.

    def add(self, group: Group) -> None:
        self.storage.stored.update(group.stores)
        self.groups |= dict.fromkeys((*group.stores, *group.sums), group)
        self.summed.update((*group.tensors, *group.stores) if group.sums else ())

    def build(
        self, stores: Sequence[Node], sums: Sequence[Node], source: Node | None = None
    ) -> Built | None:
        return build(stores, sums, self.storage.is_recomputed, self.cells.steps, source)

    def fitted(
        self,
        source: Node | None,
        stores: Sequence[Node],
        sums: Sequence[Node],
        by_cells: bool = False,
    ) -> Group | None:
        """The group for those results, if one kernel can make them and goes by cells or not as
        asked."""
        built, level = self.build(stores, sums, source), self.storage.level
        if not built or built.region.goes_by_cells != by_cells:
            return None
        # Sums for each example can be added up afterwards, but moments cannot.
        are_alike = all(
            total.params["by_example"] == built.region.by_example
            for total in sums
            if total.op is position_moments
        )
        is_ready = not source or all(level[used] < level[source] for used in built.operands)
        fits = built.region.fits_a_kernel and are_alike and is_ready
        return Group(source, stores, sums, built) if fits else None

    def has_its_operands(self, group: Group) -> bool:
        """Whether its operands lie in memory anyway. If not, XLA would have to store one for us,
        which its own fusion need not."""
        floats = (node for node in group.tensors if node.dtype.itemsize > 1)
        return all(node in self.storage.stored or node.name not in POINTWISE for node in floats)

    def in_own_kernel(self, group: Group | None, lead: Node) -> Group | None:
        """With the options and the devices of that node, unless XLA would run it after all."""
        options, devices = lead.origin.options or lead.anchor, self.cells.devices(lead)
        if not (group and group.built and options and devices and self.has_its_operands(group)):
            return None
        if isinstance(separate_call(group.built.region, group.shape, options), str):
            return None
        return dataclasses.replace(group, options=options, devices=devices)

    def ancestors(self, level: Level, nodes: Iterable[Node]) -> list[Node]:
        """The steps of that level that they are made from, up to those that a group has made."""

        def unmade(nodes: Iterable[Node]) -> list[Node]:
            steps = (node for node in nodes if node in self.storage.steps)
            return [n for n in steps if self.storage.level[n] == level and n not in self.groups]

        return postorder(unmade(nodes), lambda node: unmade(node.inputs))
