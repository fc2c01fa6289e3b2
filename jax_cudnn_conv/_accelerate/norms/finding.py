"""Decides which sums of squares belong to a norm, and which axes of its input are which."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Var

from ..._fusion.primitive import is_convolution, pass_of
from ..._runtime.jax_private import is_backward
from ..graph import Graph, shape_of
from ..terms import operation_of, unbroadcast
from ..views import is_reshape
from .following import Following, is_float, is_square, narrows
from .term import SHIFTS

_LONGEST_WAY = 16


@dataclasses.dataclass(frozen=True)
class Norm:
    following: Following
    order: tuple[int, ...]  # Of the root's axes: the rows, the positions and the channels.
    rows: int
    kind: str

    @property
    def ends(self) -> list[Any]:
        return _ends(self.following)


def _ends(following: Following) -> list[Any]:
    forms = following.forms.items()
    return [var for var, form in forms if form.is_normalised and following.has_other_users(var)]


def _way_back(
    graph: Graph, atom: Any, through: tuple[str, ...] = ()
) -> tuple[list[Any], list[str]]:
    """What a sum's operand was made of, if that has been squared, from the latest to the earliest.
    Also which of the primitives `through` were passed."""
    way, passed, is_squared = [], list[str](), False
    for _ in range(_LONGEST_WAY):
        if (index := graph.index_of(atom)) < 0:
            break
        equation = graph.equations[index]
        name, shape = equation.primitive.name, shape_of(atom)
        whole = [a for a in equation.invars if shape_of(a) == shape and is_float(a)]
        whole = [a for a in whole if len(unbroadcast(graph, a).axes) == sum(n != 1 for n in shape)]
        if name == "transpose" or is_reshape(equation):
            atom = equation.invars[0]
        elif not whole:
            break
        elif not is_squared and (is_square(equation) or (name == "mul" and len(whole) == 2)):
            atom, is_squared = whole[0], True
        elif name in through:
            atom, passed = whole[-1], [*passed, name]
        elif (name == "convert_element_type" and not narrows(equation)) or (
            is_squared and len(whole) == 1 and operation_of(equation, whole[0]) in SHIFTS
        ):
            atom = whole[0]
        else:
            break
        way += [atom] * (is_squared and isinstance(atom, Var))
    return way, passed


def _with_axes(following: Following, covered: set[int], grouped: bool) -> Norm | None:
    """None for a layer norm, whose sums run along the channels. XLA does those well."""
    shape, positions = shape_of(following.root), sorted(following.positions)
    others = [axis for axis in range(len(shape)) if axis not in positions]
    kept = [axis for axis in others if shape[axis] != 1]
    if not positions or not others:
        return None
    channel = (
        others[-1] if shape[-1] == 1 and (kept or [-1])[-1] < positions[0] else (kept or others)[-1]
    )
    steps = [step for end in _ends(following) for step in following.forms[end].factors[0]]
    varying = [step.arrangement.sources(step.term.axes) for step in steps]
    has_parameters = len(kept) > 1 and {channel} in varying and channel < positions[0]
    follows_at_once = channel > positions[-1] and all(axis < positions[0] for axis in kept[:-1])
    if len(positions) == 1 and not (follows_at_once or has_parameters or grouped):
        return None
    rows = [axis for axis in others if axis != channel and (axis in kept or axis < positions[0])]
    middle = [axis for axis in range(len(shape)) if axis not in (*rows, channel)]
    by_example = any(axis in kept for axis in rows)
    kind = (
        "group norm"
        if grouped or channel in covered
        else "instance norm"
        if by_example
        else "batch norm"
    )
    return Norm(following, (*rows, *middle, channel), len(rows), kind)


def _kernel_of(equation: JaxprEqn) -> Any:
    """None unless it is a convolution. lax's backward passes take an activation in that place."""
    if equation.primitive is lax.conv_general_dilated_p:
        return None if is_backward(equation) else equation.invars[1]
    pass_ = pass_of(equation.primitive, equation.params)
    return dict(zip(pass_.operands, equation.invars, strict=False)).get("w") if pass_ else None


def _become_a_kernel(graph: Graph, values: list[Any]) -> bool:
    """By steps that keep their size, as after weight norm or weight standardisation."""
    for value in itertools.islice(values, _LONGEST_WAY):
        for user in (graph.equations[i] for i in graph.users[value] if i < len(graph.equations)):
            if _kernel_of(user) is value:
                return True
            if not is_convolution(user.primitive):
                results: list[Any] = list(filter(is_float, user.outvars))
                values += [v for v in results if v.aval.size == value.aval.size]
    return False


def _norm_of(graph: Graph, index: int, way: list[Any]) -> Norm | None:
    """With the last of the `way` as its input."""
    root, equation = way[-1], graph.equations[index]
    form = Following(graph, root, ()).forms.get(equation.invars[0])
    if form is None or len(form.factors) != 2 or 0 in shape_of(root):
        return None
    covered = form.arrangement.within(equation.params["axes"])
    grouped = covered != form.arrangement.sources(equation.params["axes"])
    following = Following(graph, root, covered)
    # With a single group, only the parameters tell the channels from the positions.
    if covered and len(shape_of(root)) - 1 in covered and len(covered) > 2 and not grouped:
        outer = [axis for axis in following.parameter_axes if axis in (min(covered), max(covered))]
        following = Following(graph, root, covered.difference(outer[:1]))
    if index not in following.sums or not _ends(following):
        return None
    if _become_a_kernel(graph, _ends(following)):
        return None
    # What is needed anyway had better be the input.
    if any(map(following.has_other_users, way[:-1])):
        return None
    return _with_axes(following, covered, grouped)


def find_norms(graph: Graph) -> Iterator[Norm]:
    taken: set[int] = set()
    for index, equation in enumerate(graph.equations):
        if (
            equation.primitive.name != "reduce_sum"
            or index in taken
            or not is_float(equation.invars[0])
        ):
            continue
        way, _ = _way_back(graph, equation.invars[0])
        for length in range(len(way), 0, -1):
            norm = _norm_of(graph, index, way[:length])
            if norm is not None and taken.isdisjoint(norm.following.indices):
                taken.update(norm.following.indices)
                yield norm
                break


def find_masked_sums(graph: Graph) -> Iterator[int]:
    """Sums of squares over several axes with a `where` between, which is how a norm is masked."""
    for index, equation in enumerate(graph.equations):
        if equation.primitive.name == "reduce_sum" and 1 < len(equation.params["axes"]) < len(
            shape_of(equation.invars[0])
        ):
            way, passed = _way_back(graph, equation.invars[0], ("select_n",))
            if way and passed:
                yield index
