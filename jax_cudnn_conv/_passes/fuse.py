"""Joins steps and sums into regions: in a pass's epilogue, in a kernel of their own, or for XLA."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

from .._conv.call import Call
from .._conv.plan import make_plan
from .._conv.problem import Pass, Shape
from .._region.region import DTYPES
from .._region.select import sum_obstacle
from .._sharding.mode import Mode
from .graph import PASS, POINTWISE, Graph, Node, postorder
from .steps import Built, build, narrowest, whole_inputs
from .storage import Stage, Storage
from .sums import depths, is_sum, position_moments


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """The nodes that one call makes. With neither a pass nor a sum, XLA runs it."""

    source: Node | None  # Its pass.
    stores: Sequence[Node]
    sums: Sequence[Node] = ()
    built: Built | None = None
    not_joined: str = ""

    @property
    def shape(self) -> Shape:
        return (self.stores or self.sums[0].inputs)[0].shape

    @property
    def operands(self) -> list[Node]:
        return self.built.operands if self.built else []

    @property
    def whole_operands(self) -> list[Node]:
        return [node for node in self.operands if node.shape == self.shape]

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

    def __init__(self, graph: Graph) -> None:
        self.graph, self.storage = graph, Storage(graph)
        self.groups: dict[Node, Group] = {}
        self._pass_obstacle = functools.cache(_pass_obstacle)  # A model repeats its layers.
        for stage, nodes in sorted(self.storage.by_stage.items()):
            sums = [node for node in nodes if is_sum(node) and _is_worth_a_kernel(node)]
            if nodes[0].op is PASS:
                self._add(self._with_pass(nodes[0], sums))
            self.storage.store_shared(stage)
            self._take_alone(stage, [node for node in sums if node not in self.groups])
        summing = {group for group in self.groups.values() if group.sums}
        self.summed = {node for group in summing for node in (*group.whole_operands, *group.stores)}
        self._recompute_in_xla()

    def _add(self, group: Group) -> None:
        self.storage.stored.update(group.stores)
        self.groups |= dict.fromkeys((*group.stores, *group.sums), group)

    def _fitted(
        self, source: Node | None, stores: Sequence[Node], sums: Sequence[Node]
    ) -> Group | None:
        built, stage = build(stores, sums, self.storage.is_recomputed, source), self.storage.stage
        # Sums for each example can be added up afterwards, but moments cannot.
        are_alike = all(
            total.params["by_example"] == built.region.by_example
            for total in sums
            if total.op is position_moments
        )
        is_ready = not source or all(stage[used] < stage[source] for used in built.operands)
        fits = built.region.fits_a_kernel and are_alike and is_ready
        return Group(source, stores, sums, built) if fits else None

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
            # XLA would have to store such an operand for us, which its own reduction need not.
            floats = (node for node in group.whole_operands if node.dtype != bool)
            if all(node in stored or node.name not in POINTWISE for node in floats):
                return group
        return None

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

    def _take_alone(self, stage: Stage, sums: list[Node]) -> None:
        left_to_xla: set[Node] = set()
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
                if depth[used] if used.shape != node.shape else is_inner and used in reads_sums:
                    reads_sums.add(node)
            is_read = node in storage.stored or any(
                not storage.is_inner(node, user)
                or (user and is_sum(user) and user not in self.groups)
                for user in self.graph.users[node]
            )
            if is_read and node in reads_summed and node in reads_sums:
                self.groups[node] = Group(
                    None, [node], (), build([node], (), storage.is_recomputed)
                )
