"""Runs the members of a `vmap` as layers of their own.

`vmap` has moved the members inward to make groups of them. This moves them out again, and XLA
cancels the two transposes.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from ..._runtime.custom_call import VECTOR_BYTES
from ..problem import ROLES, Problem, Role
from .rewrite import Rewrite, move_axis


def one_member(problem: Problem) -> Problem:
    return dataclasses.replace(problem, groups=problem.groups // problem.members, members=1)


def can_stack(member: Problem, dtype: np.dtype) -> bool:
    """Whether each member's tensors would start where engines need them to."""
    return all(member.elements(role) * dtype.itemsize % VECTOR_BYTES == 0 for role in ROLES)


class Stack(Rewrite):
    """`each` is the rewrite of `one_member`."""

    def __init__(self, outer: Problem, each: Rewrite) -> None:
        self.outer, self.inner, self._each = outer, each.inner, each
        self.stack = outer.members

    def __str__(self) -> str:
        return ", ".join(filter(None, (f"stack of {self.stack}", str(self._each))))

    def copied(self, role: Role) -> int:
        return self.stack * self._each.copied(role)

    def enter(self, role: Role, array: jax.Array) -> jax.Array:
        members = move_axis(array.reshape(*array.shape[:-1], self.stack, -1), -2, 0)
        return self._map(self._each.enter, role, members)

    def leave(self, role: Role, array: jax.Array) -> jax.Array:
        members = self._map(self._each.leave, role, array)
        return move_axis(members, 0, -2).reshape(self.outer.shape(role))

    def _map(self, move: Callable[..., jax.Array], role: Role, members: jax.Array) -> jax.Array:
        return members if self._each.keeps(role) else jax.vmap(partial(move, role))(members)
