"""Compares a stored value with a threshold in the place of one that would have to be stored too.

A gradient asks whether z > 0, and the next layer reads max(z, 0), which gives the same answer.
"""

import numpy as np

from .constants import scalar_of
from .graph import Node, Stage, Type
from .steps import is_step, whole_inputs
from .sums import depths, is_sum

_ORDERINGS = ("gt", "ge", "lt", "le")
_LEAST_SLOPE = 1e-4


def _keeps_the_answer(test: Node, z: Node, later: Node) -> bool:
    """Whether `later`, a step on z, lies on the same side of the test's threshold."""
    threshold = scalar_of(test.inputs[1])
    bound = next((b for used in later.inputs if (b := scalar_of(used)) is not None), None)
    if later.name == "max" and bound is not None and threshold is not None:
        return bound < threshold or (bound == threshold and test.name in ("gt", "le"))
    if later.name == "min" and bound is not None and threshold is not None:
        return bound > threshold or (bound == threshold and test.name in ("lt", "ge"))

    def keeps_the_sign(case: Node) -> bool:
        slopes = [scalar_of(used) for used in case.inputs if used is not z]
        is_scaled = case.name == "mul" and len(slopes) == 1 and (slopes[0] or 0) >= _LEAST_SLOPE
        return case is z or is_scaled

    # In float16, a small negative number would too soon be rounded to zero.
    is_choice = later.name == "select_n" and threshold == 0 and z.dtype != np.float16
    return is_choice and all(map(keeps_the_sign, later.inputs[1:]))


class Thresholds(Stage):
    def applies(self) -> bool:
        tests = [
            node
            for node in self.old.nodes
            if node.name in _ORDERINGS and is_step(node) and scalar_of(node.inputs[1]) is not None
        ]
        self._depth = depths(self.old) if tests else {}
        self._instead = {
            test: stored
            for test in tests
            if not self._is_read_anyway(test.inputs[0]) and (stored := self._stored_after(test))
        }
        return bool(self._instead)

    def _is_read_anyway(self, z: Node) -> bool:
        """Whether it is a normalised tensor, which the norm's own gradient reads."""
        while is_step(z) and len(whole := whole_inputs(z)) == 1:
            if self._depth[z] > self._depth[whole[0]]:
                return True
            z = whole[0]
        return False

    def _stored_after(self, test: Node) -> Node | None:
        z, users = test.inputs[0], self.old.users
        while later := next(
            (u for u in users[z] if u and is_step(u) and _keeps_the_answer(test, z, u)), None
        ):
            z = later
            if any(not user or not (is_step(user) or is_sum(user)) for user in users[z]):
                return z
        return None

    def visit(self, node: Node) -> Node | None:
        def read(used: Node) -> Node:
            stored = self._instead.get(used)
            if stored is None or stored.number >= node.number:
                return self.made[used]
            self.new.origin, inputs = used.origin, [self.made[stored], self.made[used.inputs[1]]]
            return self.new.apply(used.op, inputs, Type(used.shape, used.dtype))

        return self.new.copy(node, list(map(read, node.inputs)))
