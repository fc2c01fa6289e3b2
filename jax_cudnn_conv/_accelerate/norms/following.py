"""Follows an array through the equations that keep it affine, or a product of two such."""

import dataclasses
import heapq
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ..._norm.reduction import small_dtype
from ..graph import Graph, shape_of
from ..terms import operation_of
from ..views import is_reshape
from .arrangement import Arrangement
from .term import SCALES, SHIFTS, Term, term_of

_MOST_EQUATIONS, _MOST_SMALL_EQUATIONS = 64, 200
_FLOATS = ("float16", "bfloat16", "float32", "float64")


class Step(NamedTuple):
    operation: str
    term: Term
    arrangement: Arrangement  # Of the array that it is broadcast to.
    centres: bool  # Whether it shifts by something that the root's plain sums gave.


class Split(NamedTuple):
    """A run of steps, in which the scales come together."""

    before: Sequence[Step]
    scales: Sequence[Step]
    after: Sequence[Step]


def split(steps: Sequence[Step]) -> Split:
    places = [i for i, step in enumerate(steps) if step.operation in SCALES]
    start, stop = (places[0], places[-1] + 1) if places else (len(steps), len(steps))
    return Split(steps[:start], steps[start:stop], steps[stop:])


@dataclasses.dataclass(frozen=True)
class Form:
    """A variable as the root after some steps, or as the product of two such."""

    arrangement: Arrangement
    factors: tuple[tuple[Step, ...], ...] = ((),)
    is_normalised: bool = False  # Whether it has been scaled by something that its squares gave.
    is_rounded: bool = False  # Whether it has been cast to a narrower dtype since.


def is_float(atom: Any) -> bool:
    dtype = getattr(atom.aval, "dtype", None)
    return dtype is not None and dtype.name in _FLOATS and not atom.aval.weak_type


def is_square(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    return name == "square" or (name == "integer_pow" and equation.params["y"] == 2)


def narrows(cast: JaxprEqn) -> bool:
    old, new = (atom.aval.dtype for atom in (*cast.invars, *cast.outvars))  # type: ignore[attr-defined]
    return old != new and jnp.finfo(new).bits <= jnp.finfo(old).bits


class Following:
    """The terms of its steps are the same at all `positions`, which are axes of the root."""

    def __init__(self, graph: Graph, root: Var, positions: Collection[int]) -> None:
        self.graph, self.root, self.positions = graph, root, positions
        self.forms: dict[Any, Form] = {root: Form(Arrangement.of(root.aval))}
        self.sums: list[int] = []  # The equations that add one of them up over all positions.
        self.indices: list[int] = []  # Those, and the ones that make the forms.
        self.parameter_axes: list[int] = []  # Positions along which alone a term varied.
        waiting = sorted(set(graph.users[root]))
        while waiting and len(self.indices) < _MOST_EQUATIONS:
            index = heapq.heappop(waiting)
            if index == len(graph.equations) or index in self.indices:
                continue
            equation = graph.equations[index]
            if self._is_sum(equation):
                self.sums.append(index)
            elif form := self._form_of(equation):
                (result,) = equation.outvars
                self.forms[result] = form
                # A normalised array with several users is best made once.
                if not form.is_normalised or len(set(graph.users[result])) == 1:
                    for user in graph.users[result]:
                        heapq.heappush(waiting, user)
            else:
                continue
            self.indices.append(index)

    def has_other_users(self, var: Any) -> bool:
        return any(index not in self.indices for index in self.graph.users[var])

    def summand(self, index: int) -> Form:
        return self.forms[self.graph.equations[index].invars[0]]

    def _is_sum(self, equation: JaxprEqn) -> bool:
        if equation.primitive.name != "reduce_sum":
            return False
        form = self.forms[equation.invars[0]]
        covered = form.arrangement.within(equation.params["axes"])
        return not form.is_normalised and covered.issuperset(self.positions)

    def _form_of(self, equation: JaxprEqn) -> Form | None:
        if len(equation.outvars) != 1 or not is_float(result := equation.outvars[0]):
            return None
        name, given = equation.primitive.name, [a for a in equation.invars if isinstance(a, Var)]
        form, *more = (self.forms[atom] for atom in given if atom in self.forms)
        is_affine, arrangement = len(form.factors) == 1, form.arrangement
        found: Form | None = None
        if name == "convert_element_type":
            # A rounding can be put off to the end, but not left out. Nor can float64 become less.
            if not narrows(equation):
                wide: Any = result.aval
                is_within = wide.dtype.itemsize <= small_dtype(self.root.aval).itemsize
                found = form if is_within and not form.is_rounded else None
            elif form.is_normalised:
                found = dataclasses.replace(form, is_rounded=True)
        elif name == "transpose":
            found = dataclasses.replace(
                form, arrangement=arrangement.transposed(equation.params["permutation"])
            )
        elif is_reshape(equation):
            reshaped = arrangement.reshaped(shape_of(result))
            found = dataclasses.replace(form, arrangement=reshaped) if reshaped else None
        elif is_square(equation) or (name == "mul" and more):
            both = (form, *(more or [form]))
            if all(
                len(f.factors) == 1 and not f.is_normalised and f.arrangement == arrangement
                for f in both
            ):
                found = Form(arrangement, (*both[0].factors, *both[1].factors))
        elif is_affine and not more and shape_of(result) == arrangement.shape():
            found = self._after_step(equation, form)
        return found if found and found.arrangement.keeps_cuts(result.aval) else None

    def _after_step(self, equation: JaxprEqn, form: Form) -> Form | None:
        own = next(atom for atom in equation.invars if isinstance(atom, Var) and atom in self.forms)
        if (operation := operation_of(equation, own)) not in (*SHIFTS, *SCALES):
            return None
        # Multiplied out, (a * x + b) * c would lose its zeros, and make NaNs of an infinite c.
        if operation in SCALES and split(form.factors[0]).after:
            return None
        term = term_of(self.graph, next(a for a in equation.invars if a is not own), shape_of(own))
        if varying := form.arrangement.sources(term.axes).intersection(self.positions):
            self.parameter_axes += list(varying) * (len(varying) == 1)
            return None
        is_normalised = form.is_normalised or (operation in SCALES and self._comes_of(term, 2))
        centres = operation in SHIFTS and self._comes_of(term, 1)
        steps = (*form.factors[0], Step(operation, term, form.arrangement, centres))
        return dataclasses.replace(form, factors=(steps,), is_normalised=is_normalised)

    def _comes_of(self, term: Term, degree: int) -> bool:
        """Whether it depends on a sum of the root, for a degree of 1, or of its squares, for 2."""
        sums = {index for index in self.sums if len(self.summand(index).factors) == degree}
        seen, waiting = set[int](), [self.graph.index_of(leaf.atom) for leaf in term.leaves]
        while sums and waiting and len(seen) < _MOST_SMALL_EQUATIONS:
            if (index := waiting.pop()) in sums:
                return True
            if index > min(sums) and index not in seen:
                seen.add(index)
                waiting += map(self.graph.index_of, self.graph.equations[index].invars)
        return False
