"""Makes regions of the pointwise work that no pass and no sum has taken, where that matters.

Where sums are applied to the tensor that they are of, that must be the very numbers that were
summed, or the two parts of a norm's gradient would not cancel. So XLA gets a region too, which
computes from the stored values, in float32. Work that XLA is slow at gets a kernel of ours.
"""

from .graph import Node
from .groups import Group, Grouping
from .sums import depths, is_sum


def _is_read(grouping: Grouping, node: Node) -> bool:
    return node in grouping.storage.stored or any(
        not grouping.storage.is_inner(node, user)
        or (user and is_sum(user) and user not in grouping.groups)
        for user in grouping.graph.users[node]
    )


def _in_our_kernel(grouping: Grouping, node: Node) -> Group | None:
    storage = grouping.storage
    if node not in storage.stored or node.dtype.itemsize != 2:
        return None
    group = grouping.fitted(None, [node], ())
    # XLA reads a concatenation's pieces where they lie, and makes several results in one kernel.
    for used in group.tensors if group else ():
        is_xlas = used in storage.steps and used not in grouping.groups
        if used.name == "concatenate" or (is_xlas and storage.level[used] == storage.level[node]):
            return None
    return grouping.in_own_kernel(group, node)


def take_pointwise(grouping: Grouping) -> None:
    storage, depth = grouping.storage, depths(grouping.graph)
    reads_summed, reads_sums = set[Node](), set[Node]()
    for node in grouping.graph.nodes:
        if node not in storage.steps or node in grouping.groups:
            continue
        for used in node.inputs:
            is_recomputed = storage.is_recomputed(used)
            if used in grouping.summed or (is_recomputed and used in reads_summed):
                reads_summed.add(node)
            if not storage.is_inner(used, node):
                reads_sums.update([node] if depth[used] else ())
            elif is_recomputed and used in reads_sums:
                reads_sums.add(node)
        applies_sums = node in reads_summed and node in reads_sums and _is_read(grouping, node)
        if group := _in_our_kernel(grouping, node):
            grouping.groups[node] = group
        elif applies_sums and (built := grouping.build([node], ())):
            grouping.groups[node] = Group(None, [node], (), built)
