"""Joins steps and sums into regions: in a pass's epilogue, in a kernel of their own, or for XLA."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import numpy as np

from .._conv.call import Call
from .._conv.plan import make_plan
from .._conv.problem import Pass, Shape
from .._region.pool_window import WINNER
from .._region.primitive import Devices
from .._region.region import DTYPES
from .._region.select import separate_call, sum_obstacle
from .._runtime.options import Options
from .._sharding.mode import Mode
from .building import Built, build
from .cells import Cells
from .graph import PASS, POINTWISE, Graph, Node, postorder
from .steps import is_small, narrowest, whole_inputs
from .storage import Stage, Storage
from .sums import depths, is_sum, position_moments


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """The nodes that one call makes. With neither a pass nor `options`, XLA runs it."""

    source: Node | None  # Its pass.
    stores: Sequence[Node]
    sums: Sequence[Node] = ()
    built: Built | None = None
    not_joined: str = ""
    # These are for a kernel of its own.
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
    def whole_operands(self) -> list[Node]:
        """Those that differ by position."""
        return [node for node in self.operands if node.shape == self.shape or not is_small(node)]

    @property
    def inputs(self) -> list[Node]:
        return [*(self.source.inputs if self.source else ()), *self.operands]


def _pass_obstacle(call: Call, mode: Mode) -> str:
    if not call.options.fusion:
        return "the option fusion is off"
    if call.dtype.name not in DTYPES:
        return f"nothing joins a convolution in {call.dtype}"
    if mode is Mode.WHOLE and make_plan(call).route != "native":
        return "XLA runs the convolution, and fuses what it can"
    return ""


def _is_worth_a_kernel(total: Node) -> bool:
    terms, params = total.inputs[0], total.params
    return not sum_obstacle(terms.shape, terms.dtype, params["by_example"], params["options"])


class Fusion:
    """`groups` has the group of each node that one makes. XLA gets the others as they are."""

    def __init__(self, graph: Graph, cells: Cells) -> None:
        self.graph, self._cells, self.storage = graph, cells, Storage(graph, cells)
        self.groups: dict[Node, Group] = {}
        self._pass_obstacle = functools.cache(_pass_obstacle)  # A model repeats its layers.
        for stage, nodes in sorted(self.storage.by_stage.items()):
            sums = [node for node in nodes if is_sum(node) and _is_worth_a_kernel(node)]
            if nodes[0].op is PASS:
                self._add(self._with_pass(nodes[0], sums))
            self.storage.store_shared(stage)
            sums = [node for node in sums if node not in self.groups]
            left_to_xla = self._take_cells(stage, sums) if stage[1] and cells.steps else set()
            self._take_alone(stage, [node for node in sums if node not in self.groups], left_to_xla)
        summing = {group for group in self.groups.values() if group.sums}
        self.summed = {node for group in summing for node in (*group.whole_operands, *group.stores)}
        self._recompute_in_xla()

    def _add(self, group: Group) -> None:
        self.storage.stored.update(group.stores)
        self.groups |= dict.fromkeys((*group.stores, *group.sums), group)

    def _build(
        self, stores: Sequence[Node], sums: Sequence[Node], source: Node | None = None
    ) -> Built | None:
        return build(stores, sums, self.storage.is_recomputed, self._cells.steps, source)

    def _fitted(
        self,
        source: Node | None,
        stores: Sequence[Node],
        sums: Sequence[Node],
        by_cells: bool = False,
    ) -> Group | None:
        built, stage = self._build(stores, sums, source), self.storage.stage
        if not built or built.region.goes_by_cells != by_cells:
            return None
        # Sums for each example can be added up afterwards, but moments cannot.
        are_alike = all(
            total.params["by_example"] == built.region.by_example
            for total in sums
            if total.op is position_moments
        )
        is_ready = not source or all(stage[used] < stage[source] for used in built.operands)
        fits = built.region.fits_a_kernel and are_alike and is_ready
        own = sums[0].params if sums and not source else {}
        group = Group(source, stores, sums, built, "", own.get("options"), own.get("devices"))
        return group if fits else None

    def _with_pass(self, source: Node, sums: list[Node]) -> Group:
        followers = (self.storage.is_inner(source, user) for user in self.graph.users[source])
        if source.params["call"].pass_ is Pass.WGRAD or not any(followers):
            return Group(source, [source])
        if obstacle := self._pass_obstacle(source.params["call"], source.params["devices"].mode):
            return Group(source, [source], not_joined=obstacle)
        choices = self.storage.choices(source)
        group = next(filter(None, (self._fitted(source, stores, ()) for stores in choices)))
        for total in sums:
            group = self._fitted(source, group.stores, [*group.sums, total]) or group
        return group if group.sums or group.stores != [source] else Group(source, [source])

    def _ancestors(self, stage: Stage, nodes: Iterable[Node]) -> list[Node]:
        """The steps of that stage that they are made from, up to those that a group has made."""

        def unmade(nodes: Iterable[Node]) -> list[Node]:
            steps = (node for node in nodes if node in self.storage.steps)
            return [n for n in steps if self.storage.stage[n] == stage and n not in self.groups]

        return postorder(unmade(nodes), lambda node: unmade(node.inputs))

    def _alone(self, stage: Stage, sums: list[Node], left_to_xla: set[Node]) -> Group | None:
        """It also makes what its sums are of, if that is stored and nothing else makes it."""
        stored, factors = self.storage.stored, [node for total in sums for node in total.inputs]
        stores = [node for node in self._ancestors(stage, factors) if node in stored]
        can_store = left_to_xla.isdisjoint(stores) and all(
            (node.shape, node.dtype) == (factors[0].shape, stores[0].dtype) and node.dtype != bool
            for node in stores
        )
        for group in filter(
            None, (self._fitted(None, s, sums) for s in [stores] * can_store + [[]])
        ):
            if self._has_its_operands(group):
                return group
        return None

    def _has_its_operands(self, group: Group) -> bool:
        """Or else XLA would have to store one for us, which its own fusion need not."""
        floats = (node for node in group.whole_operands if node.dtype != bool)
        return all(node in self.storage.stored or node.name not in POINTWISE for node in floats)

    def _by_cells(self, stores: Sequence[Node], sums: Sequence[Node]) -> Group | None:
        dtypes = {node.dtype for node in stores} - {WINNER}
        if len(dtypes) > 1 or np.dtype(bool) in dtypes:
            return None
        group = self._fitted(None, stores, sums, by_cells=True)
        if not (group and group.built and self._has_its_operands(group)):
            return None
        lead = next(node for node in group.built.computed if node in self._cells.steps)
        options = lead.origin.options or lead.anchor
        if not options or isinstance(separate_call(group.built.region, group.shape, options), str):
            return None
        return dataclasses.replace(group, options=options, devices=self._cells.devices(lead))

    def _take_cells(self, stage: Stage, sums: list[Node]) -> set[Node]:
        """Makes the stage's regions that go by cells, each of which needs only those before it.
        Returns the steps that they need and do not make."""
        storage, groups, needed = self.storage, list[Group](), set[Node]()

        def sources(nodes: Iterable[Node]) -> list[Node]:
            """They, and what they are made from in this stage."""
            return postorder(nodes, lambda n: n.inputs if storage.stage[n] == stage else ())

        def joined(place: int, stores: list[Node], totals: list[Node]) -> Group | None:
            group = groups[place]
            both = self._by_cells([*group.stores, *stores], [*group.sums, *totals])
            later = {node for each in groups[place:] for node in each.stores}
            return both if both and later.isdisjoint(sources(both.whole_operands)) else None

        for node in storage.by_stage[stage]:
            stores, totals = ([], [node]) if node in sums else ([node], [])
            if not (totals or (node in storage.steps and not storage.is_recomputed(node))):
                continue
            apart = self._build(stores, totals)
            reads = {used for used in apart.operands if not is_small(used)} if apart else set()
            for place, group in reversed([*enumerate(groups)]):
                shares = not reads.isdisjoint((*group.whole_operands, *group.stores))
                if shares and node not in needed and (both := joined(place, stores, totals)):
                    groups[place] = new = both
                    break
            else:
                if not (apart and apart.region.goes_by_cells):
                    continue
                # It also makes what is stored on the way, unless something else does.
                taken = needed.union(*(group.stores for group in groups))
                before = [n for n in self._ancestors(stage, reads) if n in reads and n not in taken]
                found = self._by_cells([*before, *stores], totals) or self._by_cells(stores, totals)
                if not found:
                    continue
                groups.append(new := found)
            needed.update(sources(new.whole_operands))
        for group in groups:
            self._add(group)
        return needed

    def _is_free_in_xla(self, stage: Stage, total: Node) -> bool:
        """Whether XLA makes or reads its terms in a fusion that no region could take over, as for a
        layer norm, and so can add them up on the way. It may not round them first, which matters
        only if the sum is applied to a tensor."""
        steps, terms = self.storage.steps, [*map(narrowest, total.inputs)]

        def followers(node: Node) -> list[Node]:
            users = filter(None, self.graph.users[node])
            return [user for user in users if user in steps and self.storage.stage[user] == stage]

        beside = [
            *(used for node in self._ancestors(stage, terms) for used in whole_inputs(node)),
            *(user for node in postorder(terms, followers) for user in self.graph.users[node]),
        ]
        is_beside = any(n and n.name in POINTWISE and n not in steps for n in beside)
        return is_beside and total not in self._applied

    @functools.cached_property
    def _applied(self) -> set[Node]:
        """All that a pass or a step waits for."""
        readers = (n for n in self.graph.nodes if n.op is PASS or n in self.storage.steps)
        return set(postorder(readers, lambda node: node.inputs))

    def _take_alone(self, stage: Stage, sums: list[Node], left_to_xla: set[Node]) -> None:
        while sums:
            first, *sums = sums
            group = self._alone(stage, [first], left_to_xla)
            if group is None or (not group.stores and self._is_free_in_xla(stage, first)):
                continue
            for total in [*sums]:
                apart = self._alone(stage, [total], left_to_xla)
                shares = apart and not {*apart.whole_operands}.isdisjoint(group.whole_operands)
                if shares and (both := self._alone(stage, [*group.sums, total], left_to_xla)):
                    group = both
                    sums.remove(total)
            self._add(group)
            # A later region that made these could need this one's results, and so itself.
            left_to_xla.update(self._ancestors(stage, group.whole_operands))

    def _recompute_in_xla(self) -> None:
        """Where XLA applies sums to the tensor that they are of, it must see the very numbers that
        were summed, or the two parts of a norm's gradient would not cancel. So it gets a region
        too, which computes from the stored values, in float32."""
        storage, depth = self.storage, depths(self.graph)
        reads_summed, reads_sums = set(), set()
        for node in self.graph.nodes:
            if node not in storage.steps or node in self.groups:
                continue
            for used in node.inputs:
                is_inner = storage.is_recomputed(used)
                if used in self.summed or (is_inner and used in reads_summed):
                    reads_summed.add(node)
                if (
                    depth[used]
                    if not storage.is_inner(used, node)
                    else is_inner and used in reads_sums
                ):
                    reads_sums.add(node)
            is_read = node in storage.stored or any(
                not storage.is_inner(node, user)
                or (user and is_sum(user) and user not in self.groups)
                for user in self.graph.users[node]
            )
            if (
                is_read
                and node in reads_summed
                and node in reads_sums
                and (built := self._build([node], ()))
            ):
                self.groups[node] = self._pointwise(Group(None, [node], (), built))

    def _pointwise(self, group: Group) -> Group:
        """Gives it a kernel of ours if XLA would not keep up with memory."""
        (node,), built = group.stores, group.built
        options, devices = node.origin.options or node.anchor, self._cells.devices(node)
        if not (built and options and devices and node in self.storage.stored):
            return group
        # XLA reads the pieces of a concatenation where they lie.
        is_joined = any(used.name == "concatenate" for used in group.whole_operands)
        region = built.region
        if (
            is_joined
            or region.goes_by_cells
            or not (region.fits_a_kernel and self._has_its_operands(group))
        ):
            return group
        if isinstance(separate_call(region, group.shape, options), str):
            return group
        return dataclasses.replace(group, options=options, devices=devices)
