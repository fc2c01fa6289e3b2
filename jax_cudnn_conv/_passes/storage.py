"""Which pointwise values lie in memory. Any other is computed again wherever it is needed.

A node's level is the last pass that it waits for, and how many kernels must run after that. A step
in the very level of a pass can run in its epilogue: all that it reads is there before the pass
starts, so no region can come to need its own result. A step that is computed through
one of `cells.py`'s is cellwise. No epilogue can take it, so it waits for at least one kernel.
"""

import collections
from collections.abc import Iterator, Sequence

from .._region.operations import COMPARISONS
from .._region.select import has_fast_epilogue
from .cells import LOADS, Cells
from .constants import scalar_of
from .graph import PASS, Graph, Node, postorder
from .steps import is_small, is_step, last_step, narrowest, whole_inputs
from .sums import is_sum

Level = tuple[float, int]
_LONGEST_CHAIN = 24  # Of steps that are computed again.


class Storage:
    def __init__(self, graph: Graph, cells: Cells) -> None:
        self._users, self._cells = graph.users, cells
        shapes = {node.shape for node in graph.nodes if node.op is PASS}
        shapes |= {node.inputs[0].shape for node in graph.nodes if is_sum(node)}
        for node, step in cells.steps.items():
            shapes |= {node.shape, node.inputs[-1].shape} if step.name else set()
        self.steps = cells.steps.keys() | {
            node
            for node in graph.nodes
            if node.shape in shapes and is_step(node) and cells.by_position.isdisjoint(node.inputs)
        }
        self.level: dict[Node, Level] = {}
        self.by_level: dict[Level, list[Node]] = collections.defaultdict(list)
        self.stored: set[Node] = set()
        self.compared: set[Node] = set()  # Those that every reader must see with the same bits.
        self.cellwise: set[Node] = set()
        self._reads: dict[Node, tuple[frozenset[Node], int]] = {}
        for node in graph.nodes:
            self.stored.update(self._must_be_stored(node))
        self._required = {*self.stored}
        self._set_levels(graph, {})
        if cells.steps:
            self._find_cellwise(graph)
            self._set_levels(graph, {})
        if delays := self._delays(graph):
            self._set_levels(graph, delays)
        for node in graph.nodes:
            self.by_level[self.level[node]].append(node)

    def _must_be_stored(self, node: Node) -> Iterator[Node]:
        name = self._name(node)
        is_needed = name in ("pad", "pack", "window_winner") or any(
            map(_needs_memory, self._users[node])
        )
        if is_needed or self._is_drawn_mask(node):
            yield node
        if name in LOADS:
            yield from node.inputs
        # Computed twice, a value may differ in its last bit, and no longer equal its maximum.
        if node.name in COMPARISONS and _may_be_computed_apart(node):
            self.compared.update(sides := [*map(self._exact_source, node.inputs)])
            yield from sides
        # What other operations get is rounded, and its sums must be of those very numbers.
        for factor in node.inputs if is_sum(node) else ():
            users = self._users[factor]
            if not all(self.is_inner(factor, u) and self._name(u) != "pad" for u in users):
                yield narrowest(factor)

    def _name(self, node: Node | None) -> str:
        return self._cells.steps[node].name if node in self._cells.steps else ""

    def _exact_source(self, node: Node) -> Node:
        """The value from which this one follows with no rounding."""
        while self._name(node := narrowest(node)) in ("repeat", "window_max", "channel_max"):
            node = node.inputs[0]
        return node

    def _find_cellwise(self, graph: Graph) -> None:
        for node in graph.nodes:
            sources = filter(self.is_recomputed, node.inputs)
            is_follower = (node in self.steps or is_sum(node)) and not self.cellwise.isdisjoint(
                sources
            )
            if not (is_follower or node in self._cells.steps):
                continue
            self.cellwise.add(node)
            users = self._users[node]
            if is_sum(node) or node in self._cells.by_position or node.dtype == bool:
                continue
            if not all(self.is_inner(node, user) for user in users) or self._is_complete(node):
                self.stored.add(narrowest(node) if narrowest(node) in self.cellwise else node)
            # Another kernel would have to read several times as much to pool it again.
            if self._name(node).startswith("window") and len(self._reader_levels(node)) > 1:
                self.stored.add(narrowest(last_step(graph, node)))

    def release(self, node: Node) -> None:
        """Stops storing a cellwise step that XLA makes after all, and may fuse with what reads
        it."""
        if node not in self._required and self.steps.isdisjoint(self._users[node]):
            self.stored.discard(node)

    def _is_complete(self, node: Node) -> bool:
        """Whether it is only added to a later pass's result, which that one's epilogue can do."""
        (user, *others), last = self._users[node], self.level[node][0]
        if user is None or others or user.name not in ("add", "add_any"):
            return False
        return self.level[user][0] > last > 0

    def _reader_levels(self, node: Node) -> set[Level]:
        def followers(used: Node) -> list[Node]:
            is_open = self.is_recomputed(used) and self.level[used] == self.level[node]
            return [*filter(None, self._users[used])] if is_open else []

        return {self.level[n] for n in postorder([node], followers) if not followers(n)}

    def tensors_of(self, node: Node) -> list[Node]:
        """The inputs of a step that differ by position."""
        if node in self._cells.steps:
            return [used for used in node.inputs if not is_small(used)]
        return whole_inputs(node)

    def _set_levels(self, graph: Graph, delays: dict[Node, float]) -> None:
        for node in graph.nodes:
            if node.op is PASS:
                self.level[node] = (delays.get(node, node.number), 0)
            else:
                ready = (self._ready(used, node) for used in node.dependencies)
                last, kernels = max(ready, default=(0, 0))
                self.level[node] = last, max(kernels, node in self.cellwise)

    def _delays(self, graph: Graph) -> dict[Node, float]:
        """A pass whose result goes only into steps that wait for a later pass may run after that
        one instead, and have the steps as its epilogue. That pays in two cases:

        - They wait for the later one's sums, as when a projection's gradient is added to a norm's.
        - The later one has fewer taps, and so less arithmetic to hide their reads behind.
        """
        ends = {node: last_step(graph, node) for node in graph.nodes if node.op is PASS}
        by_number, delays = {node.number: node for node in ends}, {}
        for node, end in ends.items():
            last, kernels = self.level[end]
            if last <= node.number or end in self.cellwise:
                continue
            call, later = node.params["call"], by_number[int(last)]
            is_heavier = call.problem.taps > later.params["call"].problem.taps
            if (kernels or (is_heavier and ends[later] is end)) and has_fast_epilogue(call):
                delays[node] = last + node.number / (graph.nodes[-1].number + 1)
        return delays

    def _is_drawn_mask(self, node: Node) -> bool:
        """Whether it compares numbers that XLA makes for that alone, as dropout's random ones. The
        mask takes a quarter of their memory."""
        if node not in self.steps or node.name not in COMPARISONS:
            return False
        chain = postorder(whole_inputs(node), lambda n: whole_inputs(n) if n in self.steps else ())
        inside = {node, *chain}
        is_cellwise = not inside.isdisjoint(self._cells.steps)
        return not is_cellwise and all(
            n.op is not PASS and inside.issuperset(self._users[n]) for n in chain
        )

    def is_inner(self, used: Node, user: Node | None) -> bool:
        """Whether one kernel could pass the value from the one to the other in a register."""
        if user in self._cells.steps:
            return not is_small(used) and self._name(user) not in LOADS
        return bool(user and (is_sum(user) or (user in self.steps and user.shape == used.shape)))

    def _ready(self, used: Node, user: Node) -> Level:
        last, kernels = self.level[used]
        is_made_there = used in self.steps or used.op is PASS
        waits = is_sum(used) or (is_made_there and not self.is_inner(used, user))
        return last, kernels + waits

    def is_recomputed(self, node: Node) -> bool:
        is_stored = node in self.stored and node not in self._cells.by_position
        return node in self.steps and not is_stored

    def choices(self, source: Node) -> Iterator[list[Node]]:
        """What the epilogue of that pass could store, from the most work to none."""
        level = self.level[source]
        members = [source, *(node for node in self.by_level[level] if node in self.steps)]
        needed = [node for node in members if node in self.stored]
        wanted = [
            node
            for node in members
            if any(
                user not in self.steps or self.level[user] != level for user in self._users[node]
            )
        ]
        if all(node.dtype == source.dtype for node in needed):
            yield sorted({*needed, *_dominators(members, wanted, needed)[:1]}, key=members.index)
        for node in _dominators(members, [*wanted, *needed], ()):
            yield [node]

    def store_shared(self, level: Level) -> None:
        """Stores the steps that several kernels read, where computing them again costs more."""
        steps = [node for node in self.by_level[level] if self.is_recomputed(node)]
        readers: dict[Node, frozenset[Level]] = {}
        for node in reversed(steps):
            each = (readers.get(user) or {self.level[user]} for user in self._users[node] if user)
            readers[node] = frozenset().union(*each)
        for node in steps:
            parts = [self._reads_of(used) for used in self.tensors_of(node)]
            tensors = frozenset().union(*(tensors for tensors, _ in parts))
            self._reads[node] = tensors, (length := 1 + max(length for _, length in parts))
            count, reads = len(readers[node]), len(tensors)
            forks = all(readers.get(user) != readers[node] for user in self._users[node] if user)
            is_dear = count * reads > reads + 1 + count - (level in readers[node])
            is_wanted = count > 1 and forks and (is_dear or length > _LONGEST_CHAIN)
            if is_wanted and node not in self._cells.by_position:
                self.stored.add(narrowest(node))

    def _reads_of(self, node: Node) -> tuple[frozenset[Node], int]:
        """The tensors that it is computed from, and by how long a chain of steps."""
        node = narrowest(node)
        return self._reads[node] if self.is_recomputed(node) else (frozenset([node]), 0)


def _may_be_computed_apart(comparison: Node) -> bool:
    """Whether its two sides may be computed apart. A constant is exact, and `z != z` or
    `z > 0.2 * z` has both sides from one value."""
    first, second = sorted(comparison.inputs, key=lambda node: node.number)
    if first is second or scalar_of(first) is not None or scalar_of(second) is not None:
        return False
    return second.name != "mul" or any(
        used is not first and scalar_of(used) is None for used in second.inputs
    )


def _needs_memory(user: Node | None) -> bool:
    """Any other user is one that XLA can fuse with what makes its operand."""
    if user is None or user.op is PASS or user.name in ("dot_general", "optimization_barrier"):
        return True
    return user.is_original and (not user.origin.is_open or isinstance(user.type, list))


def _dominators(members: list[Node], ends: Sequence[Node], cuts: Sequence[Node]) -> list[Node]:
    """The members of the first one's dtype through which every way from that to the `ends` leads,
    from the last to the first. Ways through the `cuts` do not count."""
    source = members[0]
    above: dict[Node, Node] = {source: source}

    def meet(nodes: list[Node]) -> Node:
        while len(distinct := set(nodes)) > 1:
            last = max(distinct, key=lambda node: node.number)
            nodes = [*(distinct - {last}), above[last]]
        return nodes[0]

    for node in members[1:]:
        if before := [used for used in node.inputs if used in above and used not in cuts]:
            above[node] = meet(before)
    if not (reached := [node for node in ends if node in above and node not in cuts]):
        return []
    chain = [meet(reached)]
    while chain[-1] is not source:
        chain.append(above[chain[-1]])
    return [node for node in chain if node.dtype == source.dtype]
