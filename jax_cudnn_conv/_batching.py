"""`vmap` of a pass as one larger pass.

The result always carries the mapped axis, so two or three of x, w and y do. The axis then merges
into the one size of the problem that exactly those tensors share, and nothing is broadcast.
"""

import dataclasses

import jax
import jax.numpy as jnp

from ._problem import Problem, Role

_SHARED_SIZE = {"xy": "batch", "wx": "in_channels", "wy": "out_channels", "wxy": "groups"}


class Fold:
    """Merges a mapped axis of `size` into the problem, for the tensors in `roles`."""

    def __init__(self, problem: Problem, roles: set[Role], size: int) -> None:
        self._inner = problem
        self._size = size
        self._field = _SHARED_SIZE["".join(sorted(roles))]
        grown = {self._field: size * getattr(problem, self._field)}
        if self._field == "groups":
            grown["members"] = size * problem.members
        self.problem = dataclasses.replace(problem, **grown)

    def _place(self, role: Role) -> tuple[int, int]:
        """The axis to merge into, and how many groups along it must stay outermost."""
        last = self._inner.rank + 1
        if self._field == "batch":
            return 0, 1
        if self._field == "groups":
            return last, 1
        if self._field == "in_channels" and role == "w":
            return last - 1, 1
        return last, self._inner.groups

    def merge(self, role: Role, array: jax.Array, mapped_axis: int) -> jax.Array:
        axis, groups = self._place(role)
        array = jnp.moveaxis(array, mapped_axis, axis)
        if groups > 1:
            shape = array.shape
            array = array.reshape(*shape[:-1], groups, shape[-1] // groups).swapaxes(-2, -3)
        return array.reshape(self.problem.shape(role))

    def split(self, role: Role, array: jax.Array) -> tuple[jax.Array, int]:
        """The inverse of `merge`, with where it leaves the mapped axis."""
        axis, groups = self._place(role)
        shape = self._inner.shape(role)
        if groups > 1:
            array = array.reshape(*shape[:-1], groups, self._size, shape[-1] // groups)
            array = array.swapaxes(-2, -3)
        return array.reshape(*shape[:axis], self._size, *shape[axis:]), axis
