"""Joins steps and sums into regions: in a pass's epilogue, in a kernel of their own, or for XLA."""

import dataclasses
import functools

from .._conv.call import Call
from .._conv.plan import make_plan
from .._conv.problem import Pass
from .._region.region import DTYPES
from .._region.select import sum_obstacle
from .._sharding.mode import Mode
from .cell_groups import take_cells
from .cells import Cells
from .graph import PASS, POINTWISE, Graph, Node, postorder
from .groups import Group, Grouping
from .pointwise_groups import take_pointwise
from .steps import narrowest, whole_inputs
from .storage import Level
from .sums import is_sum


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


class _Fusion(Grouping):
    def __init__(self, graph: Graph, cells: Cells) -> None:
        super().__init__(graph, cells)
        self._pass_obstacle = functools.cache(_pass_obstacle)  # A model repeats its layers.

    def take_level(self, level: Level, nodes: list[Node]) -> None:
        sums = [node for node in nodes if is_sum(node) and _is_worth_a_kernel(node)]

        def left() -> list[Node]:
            return [node for node in sums if node not in self.groups]

        if nodes[0].op is PASS:
            self.add(self._with_pass(nodes[0], sums))
        self.storage.store_shared(level)
        left_to_xla = take_cells(self, level, left())
        self._take_alone(level, left(), left_to_xla)

    def _with_pass(self, source: Node, sums: list[Node]) -> Group:
        followers = (self.storage.is_inner(source, user) for user in self.graph.users[source])
        if source.params["call"].pass_ is Pass.WGRAD or not any(followers):
            return Group(source, [source])
        if obstacle := self._pass_obstacle(source.params["call"], source.params["devices"].mode):
            return Group(source, [source], not_joined=obstacle)
        choices = self.storage.choices(source)
        group = next(filter(None, (self.fitted(source, stores, ()) for stores in choices)))
        for total in sums:
            group = self.fitted(source, group.stores, [*group.sums, total]) or group
        return group if group.sums or group.stores != [source] else Group(source, [source])

    def _alone(self, level: Level, sums: list[Node], left_to_xla: set[Node]) -> Group | None:
        """It also makes what its sums are of, if that is stored and nothing else makes it."""
        stored, factors = self.storage.stored, [node for total in sums for node in total.inputs]
        stores = [node for node in self.ancestors(level, factors) if node in stored]
        can_store = left_to_xla.isdisjoint(stores) and all(
            (node.shape, node.dtype) == (factors[0].shape, stores[0].dtype) and node.dtype != bool
            for node in stores
        )
        choices = [stores, []] if can_store else [[]]
        for group in filter(None, (self.fitted(None, each, sums) for each in choices)):
            if self.has_its_operands(group):
                params = sums[0].params
                return dataclasses.replace(
                    group, options=params["options"], devices=params["devices"]
                )
        return None

    def _is_free_in_xla(self, level: Level, total: Node) -> bool:
        """Whether XLA makes or reads its terms in a fusion that no region could take over, as for a
        layer norm, and so can add them up on the way. It may not round them first, which matters
        only if the sum is applied to a tensor."""
        steps, terms = self.storage.steps, [*map(narrowest, total.inputs)]

        def followers(node: Node) -> list[Node]:
            users = filter(None, self.graph.users[node])
            return [user for user in users if user in steps and self.storage.level[user] == level]

        beside = [
            *(used for node in self.ancestors(level, terms) for used in whole_inputs(node)),
            *(user for node in postorder(terms, followers) for user in self.graph.users[node]),
        ]
        is_beside = any(n and n.name in POINTWISE and n not in steps for n in beside)
        return is_beside and total not in self._applied

    @functools.cached_property
    def _applied(self) -> set[Node]:
        """All that a pass or a step waits for."""
        readers = (n for n in self.graph.nodes if n.op is PASS or n in self.storage.steps)
        return set(postorder(readers, lambda node: node.inputs))

    def _take_alone(self, level: Level, sums: list[Node], left_to_xla: set[Node]) -> None:
        while sums:
            first, *sums = sums
            group = self._alone(level, [first], left_to_xla)
            if group is None or (not group.stores and self._is_free_in_xla(level, first)):
                continue
            for total in [*sums]:
                apart = self._alone(level, [total], left_to_xla)
                shares = apart and not {*apart.tensors}.isdisjoint(group.tensors)
                if shares and (both := self._alone(level, [*group.sums, total], left_to_xla)):
                    group = both
                    sums.remove(total)
            self.add(group)
            # A later region that made these could need this one's results, and so itself.
            left_to_xla.update(self.ancestors(level, group.tensors))


def fuse(graph: Graph, cells: Cells) -> Grouping:
    fusion = _Fusion(graph, cells)
    for level, nodes in sorted(fusion.storage.by_level.items()):
        fusion.take_level(level, nodes)
    take_pointwise(fusion)
    return fusion
