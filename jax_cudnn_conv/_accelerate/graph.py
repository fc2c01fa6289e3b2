"""A jaxpr as a graph, and the one way to run an equation of it."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from .._runtime.x64 import x64_for


class Graph:
    """An equation goes by its index. The jaxpr's results are used by one past the last."""

    def __init__(self, equations: Sequence[JaxprEqn], results: Sequence[Any]) -> None:
        self.equations, self.results = equations, results
        self.calls: dict[int, JaxprEqn] = {}  # The `jit` that an equation was taken out of.
        self.constants: dict[Var, Any] = {}  # Of those.
        self.users: dict[Any, list[int]] = collections.defaultdict(list)
        self.counts = collections.Counter(equation.primitive for equation in equations)
        self._indices = {var: i for i, equation in enumerate(equations) for var in equation.outvars}
        for index, atoms in enumerate([*(equation.invars for equation in equations), results]):
            for atom in atoms:
                if isinstance(atom, Var):
                    self.users[atom].append(index)

    def index_of(self, atom: Var | Literal) -> int:
        """Of the equation that computes it, or -1."""
        return self._indices.get(atom, -1) if isinstance(atom, Var) else -1

    def producer(self, atom: Var | Literal, *names: str) -> JaxprEqn | None:
        """The equation that computes `atom`, if its primitive has one of these names."""
        index = self.index_of(atom)
        is_named = index >= 0 and self.equations[index].primitive.name in names
        return self.equations[index] if is_named else None

    def only_user(self, var: Var | Literal) -> int | None:
        users = self.users[var] if isinstance(var, Var) else []
        return users[0] if len(users) == 1 and users[0] < len(self.equations) else None


def shape_of(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def opened(jaxpr: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """A jaxpr, closed or not, and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


@contextlib.contextmanager
def context_of(equation: JaxprEqn) -> Iterator[None]:
    """Its name in profiles, its source line, its mesh and so on."""
    source = equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with (
        source_info_util.user_context(source.traceback, name_stack=names),
        equation.ctx.manager,
        x64_for(*(atom.aval for atom in (*equation.invars, *equation.outvars))),
    ):
        yield


def bind(equation: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    primitive = equation.primitive
    result = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))
    return list(result) if primitive.multiple_results else [result]
