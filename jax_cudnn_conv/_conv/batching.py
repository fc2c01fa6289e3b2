"""`vmap` of a pass as one larger pass.

The result always carries the mapped axis, so two or three of x, w and y do. The axis then merges
into the one size of the problem that exactly those tensors share, and nothing is broadcast.
"""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from .._sharding.explicit import cuts_of
from .problem import Problem, Role

_SHARED_SIZE = {"xy": "batch", "wx": "in_channels", "wy": "out_channels", "wxy": "groups"}


class Fold:
    """Merges a mapped axis into the problem. `mapped` holds the operands with one, and where."""

    def __init__(
        self, problem: Problem, result: Role, mapped: Mapping[Role, tuple[jax.Array, int]]
    ) -> None:
        self._inner = problem
        (self._size,) = {array.shape[axis] for array, axis in mapped.values()}
        self._field = _SHARED_SIZE["".join(sorted({*mapped, result}))]
        grown = {self._field: self._size * getattr(problem, self._field)}
        if self._field == "groups":
            grown["members"] = self._size * problem.members
        self.problem = dataclasses.replace(problem, **grown)
        # Of two axes that merge, only the outer one can stay split over devices.
        self._goes_inside = self._field != "groups" and any(
            cuts_of(jax.typeof(array))[self._axis(role) + (axis <= self._axis(role))]
            for role, (array, axis) in mapped.items()
        )

    def _axis(self, role: Role) -> int:
        """The axis to merge into."""
        if self._field == "batch":
            return 0
        return self._inner.rank + (self._field != "in_channels" or role != "w")

    def _outer(self, role: Role) -> int:
        """How many parts of that axis stay outside of the mapped one."""
        if self._goes_inside:
            return self._inner.shape(role)[self._axis(role)]
        has_groups = self._axis(role) == self._inner.rank + 1 and self._field != "groups"
        return self._inner.groups if has_groups else 1

    def merge(self, role: Role, array: jax.Array, mapped_axis: int) -> jax.Array:
        axis, outer = self._axis(role), self._outer(role)
        array = jnp.moveaxis(array, mapped_axis, axis)
        if outer > 1:
            before, (size, *after) = array.shape[: axis + 1], array.shape[axis + 1 :]
            array = array.reshape(*before, outer, size // outer, *after).swapaxes(axis, axis + 1)
        return array.reshape(self.problem.shape(role))

    def split(self, role: Role, array: jax.Array) -> tuple[jax.Array, int]:
        """The inverse of `merge`, with where it leaves the mapped axis."""
        axis, outer, shape = self._axis(role), self._outer(role), self._inner.shape(role)
        before, (size, *after) = shape[:axis], shape[axis:]
        if outer > 1:
            array = array.reshape(*before, outer, self._size, size // outer, *after)
            array = array.swapaxes(axis, axis + 1)
        return array.reshape(*before, self._size, size, *after), axis
