"""Keeps a bit for each element, where a gradient would read a whole tensor only for its signs.

That is so for the relu that ends a residual block. The kernel that applies the block's last norm
then also stores the bits, and a later input gradient's epilogue reads those.
"""

from .._conv.problem import Pass
from .._region.bits import BYTE, pack_bits, unpack_bits
from .._region.operations import COMPARISONS
from .._region.select import cell_obstacle, has_fast_epilogue
from .._sharding.mode import Mode
from .constants import scalar_of
from .graph import PASS, Node, Stage, Type, postorder
from .steps import is_step, whole_inputs
from .sums import depths

_CHANNELS = 128  # TMA loads 16 bytes of a pixel at the least.
_LEAST_BYTES = 1 << 22  # Of the tensor. A smaller one comes from the L2 cache.


class Masks(Stage):
    def applies(self) -> bool:
        tests = [
            node
            for node in self.old.nodes
            if node.name in COMPARISONS and is_step(node) and node.shape[-1] % _CHANNELS == 0
        ]
        self._depth = depths(self.old) if tests else {}
        self._tests = {test for test in tests if self._is_of_a_blocks_result(test)}
        self._tests = set(filter(self._is_read_by_an_epilogue, self._tests))
        return bool(self._tests)

    def _is_of_a_blocks_result(self, test: Node) -> bool:
        x, threshold = test.inputs
        options = test.origin.options or x.anchor
        if not options or scalar_of(threshold) is None or not is_step(x):
            return False
        if x.size * x.dtype.itemsize < _LEAST_BYTES or cell_obstacle(
            x.shape, x.dtype, None, options
        ):
            return False
        # No other part of the gradient may need x.
        others = [user for user in self.old.users[x] if user is not test]
        is_passed_on = all(user and (user.op is PASS or user.name == "add") for user in others)
        return is_passed_on and any(u and u.op is PASS for u in others) and self._waits_for_sums(x)

    def _waits_for_sums(self, x: Node) -> bool:
        """No epilogue can then make it, and so some other kernel does."""

        def steps_before(node: Node) -> list[Node]:
            is_inside = is_step(node) and self._depth[node] == self._depth[x]
            return whole_inputs(node) if is_inside else []

        tensors = (node for node in postorder([x], steps_before) if not steps_before(node))
        return all(self._depth[node] < self._depth[x] for node in tensors)

    def _is_read_by_an_epilogue(self, test: Node) -> bool:
        readers = [user for user in self.old.users[test] if user and user.number > test.number]
        node = readers[-1] if readers else None
        while node and is_step(node):
            floats = [used for used in whole_inputs(node) if used.dtype != bool]
            node = max(floats, key=lambda used: used.number, default=None)
        if not node or node.op is not PASS or node.params["devices"].mode is not Mode.WHOLE:
            return False
        return node.params["call"].pass_ is Pass.DGRAD and has_fast_epilogue(node.params["call"])

    def visit(self, node: Node) -> Node | None:
        if node not in self._tests:
            return None
        packed = Type((*node.shape[:-1], node.shape[-1] // 8), BYTE)
        bits = self.new.apply(pack_bits, [self.copy(node)], packed)
        bits.anchor = node.inputs[0].anchor
        return self.new.apply(unpack_bits, [bits], Type(node.shape, node.dtype))
