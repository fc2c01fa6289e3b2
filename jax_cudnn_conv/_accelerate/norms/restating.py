"""A norm's sums and its affine map as matches, in terms of `_norm`'s primitives."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._fusion.activations import Fusable
from ..._fusion.epilogue import cast
from ..._fusion.primitive import is_convolution
from ..._norm.primitives import Ends
from ..._norm.reduction import can_fuse_derivative
from ..._runtime.findings import Finding
from ..._runtime.options import Options, options_of
from ..._sharding.explicit import cuts_of, reshard_like
from ..constants import value_of
from ..formulas import find_activation
from ..graph import Graph, bind, shape_of
from ..matches import Match, Replacement
from ..views import is_reshape
from .finding import Norm, find_masked_sums, find_norms
from .following import Form, Step, is_float, narrows, split
from .term import OPERATIONS, SCALES


@dataclasses.dataclass
class _Restatement:
    """Its small arrays are like the root, but for a size of 1 along the positions."""

    norm: Norm
    options: Options
    _ends: Ends | None = None
    _moments: jax.Array | None = None

    @property
    def _positions(self) -> Sequence[int]:
        return self.norm.order[self.norm.rows : -1]

    def _mean_and_variance(self, root: jax.Array) -> list[jax.Array]:
        if self._moments is None:
            self._ends = Ends(jnp.transpose(root, self.norm.order), self.norm.rows, self.options)
            self._moments = self._ends.moments()
        middle = range(self.norm.rows, root.ndim - 1)
        back = sorted(range(root.ndim), key=self.norm.order.__getitem__)
        return [
            jnp.expand_dims(m, middle).transpose(back) for m in jnp.unstack(self._moments, axis=-2)
        ]

    def _through(
        self, steps: Sequence[Step], terms: Iterator[Any], value: jax.Array
    ) -> list[jax.Array]:
        """What the steps make of a value, and by how much they scale."""
        scale = jnp.ones_like(value)
        for operation, given, arrangement, _ in steps:
            shape = arrangement.shape(self._positions)
            term = given.value(terms, shape, value.dtype)
            term = arrangement.undo(term, self._positions)
            value = OPERATIONS[operation](value, term)
            scale = OPERATIONS[operation](scale, term) if operation in SCALES else scale
            scale = -scale if operation == "rsub" else scale
        return [value, scale]

    def sum(self, form: Form, equations: Sequence[Any], root: jax.Array, *terms: Any) -> jax.Array:
        """The equations are the sum, and any that make a mean of it."""
        equation, *averaging = equations
        mean, variance = self._mean_and_variance(root)
        given = iter(terms)
        (average, scale), *second = (self._through(steps, given, mean) for steps in form.factors)
        for other, other_scale in second:
            average = average * other + scale * other_scale * variance
        average, axes = form.arrangement.apply(average, self._positions), equation.params["axes"]
        count = math.prod(root.shape[axis] for axis in self._positions)
        total = _mean(average, axes) if averaging else (average * count).sum(axes)
        total = reshard_like(cast(total, equation.outvars[0].aval.dtype), equation.outvars[0].aval)
        for reshape in averaging[:-1]:
            (total,) = bind(reshape, [total])
        return total

    def end(
        self, form: Form, activation: Fusable, dtype: Any, root: jax.Array, *terms: Any
    ) -> jax.Array:
        """The last of the `terms` is the residual, if there is one."""
        steps, given = split(form.factors[0]), iter(terms)
        # The centre is the x that the first shifts take to zero. Any value of x would lead there,
        # and the mean does so without rounding.
        mean = lax.stop_gradient(self._mean_and_variance(root)[0])
        distance, sign = self._through(steps.before, given, mean)
        scale, _ = self._through(steps.scales, given, sign)
        shift, last_sign = self._through(steps.after, given, jnp.zeros_like(mean))
        centre, scale = mean - sign * distance, last_sign * scale
        order, residual = self.norm.order, next(given, None)
        small = [
            a.transpose(order).squeeze(range(self.norm.rows, a.ndim - 1))
            for a in (centre, scale, shift, *([] if _centres(steps.before) else [mean]))
        ]
        if residual is not None:
            residual = form.arrangement.undo(residual).transpose(order)
        assert self._ends is not None
        y = self._ends.affine(small, activation, residual, dtype)
        return form.arrangement.apply(y.transpose(sorted(range(y.ndim), key=order.__getitem__)))


def _centres(steps: Sequence[Step]) -> bool:
    return any(step.centres for step in steps)


def _mean(values: jax.Array, axes: Sequence[int]) -> jax.Array:
    """About the first value, so that the channels of a group are in effect rounded only once."""
    first, cuts = lax.stop_gradient(values), cuts_of(jax.typeof(values))
    for axis in axes:
        first = first if cuts[axis] else lax.slice_in_dim(first, 0, 1, axis=axis)
    if first.shape == values.shape:
        return values.mean(axes)
    return first.mean(axes) + (values - first).mean(axes)


def _averaging(graph: Graph, index: int) -> list[int]:
    """The reshapes and the division by its count that follow a sum, if there is such a division.

    A mean that went by way of the sum would be rounded twice more, which counts when it is large.
    """
    equation, indices = graph.equations[index], list[int]()
    count = math.prod(shape_of(equation.invars[0])[axis] for axis in equation.params["axes"])
    total = equation.outvars[0]
    while (user := graph.only_user(total)) is not None:
        equation = graph.equations[user]
        indices.append(user)
        if equation.primitive is lax.div_p:
            divisor = value_of(graph, equation.invars[1])
            if divisor is not None and divisor.shape == () and divisor.item() == count:
                return indices
        if not is_reshape(equation):
            break
        total = equation.outvars[0]
    return []


def _tail(graph: Graph, end: Any, taken: set[int]) -> tuple[list[int], Fusable, list[Any]]:
    """The equations of a residual and an activation that can join, the latter, and the former."""
    indices, residual, index = [], [], graph.only_user(end)
    if index is not None and index not in taken and graph.equations[index].primitive is lax.add_p:
        equation = graph.equations[index]
        indices, residual = [index], [atom for atom in equation.invars if atom is not end]
        if not residual[0].aval == end.aval == equation.outvars[0].aval:
            indices, residual = [], []
    found = find_activation(graph, graph.equations[index].outvars[0] if indices else end)  # type: ignore[index]
    # XLA adds a residual at no cost, unless the backward sums then depend on it.
    if found is None or not can_fuse_derivative(found[0], bool(residual)):
        return [], Fusable(), []
    indices += found[1]
    # A norm in float32 before a 16-bit layer, whose cotangent then need not be widened.
    index = graph.only_user(graph.equations[indices[-1]].outvars[0])
    if (
        not residual
        and end.aval.dtype == jnp.float32
        and index is not None
        and graph.equations[index].primitive is lax.convert_element_type_p
    ):
        indices += [index] * (
            is_float(graph.equations[index].outvars[0]) and narrows(graph.equations[index])
        )
    return indices, found[0], residual


def _obstacle(graph: Graph, norm: Norm, options: Options) -> str:
    if not options.norms:
        return "the option norms is off"
    if not all(_centres(norm.following.forms[end].factors[0]) for end in norm.ends):
        return "it subtracts no mean"
    is_turned = any(
        shape_of(norm.following.root)[axis] != 1
        for axis in norm.order[:-1]
        if axis > norm.order[-1]
    )
    # Next to a convolution of ours, the transposes cancel.
    if is_turned and not any(is_convolution(equation.primitive) for equation in graph.equations):
        return "its channels are not last, and it is in a function without a convolution"
    return ""


def _terms(form: Form) -> list[Any]:
    return [leaf.atom for steps in form.factors for step in steps for leaf in step.term.leaves]


def restate_norms(graph: Graph, options: Options) -> list[Match]:
    matches: list[Match] = []
    taken: set[int] = set()
    for norm in reversed(list(find_norms(graph))):
        following, root = norm.following, norm.following.root
        own = options_of(graph.equations[following.sums[0]], options)
        shapes = f"{root.aval.dtype} {shape_of(root)}"  # type: ignore[attr-defined]
        if obstacle := _obstacle(graph, norm, own):
            matches.append(
                Replacement.none(
                    graph, graph.index_of(norm.ends[0]), Finding(norm.kind, shapes, False, obstacle)
                )
            )
            continue
        finding, restatement = Finding(norm.kind, shapes, True, ""), _Restatement(norm, own)
        # With its input's equation among them, the calls around the norm are opened.
        around = [*following.indices, *[graph.index_of(root)] * (graph.index_of(root) >= 0)]
        for index in following.sums:
            form, tail = following.summand(index), _averaging(graph, index)
            function = partial(restatement.sum, form, [graph.equations[i] for i in (index, *tail)])
            inputs = [root, *_terms(form)]
            matches.append(Replacement([index, *around, index, *tail], inputs, function, finding))
        for end in norm.ends:
            form, index = following.forms[end], graph.index_of(end)
            tail, activation, residual = _tail(graph, end, taken)
            taken.update(tail)
            result: Any = graph.equations[(index, *tail)[-1]].outvars[0]
            function = partial(restatement.end, form, activation, result.aval.dtype)
            inputs = [root, *_terms(form), *residual]
            matches.append(Replacement([index, *around, index, *tail], inputs, function, finding))
    for index in find_masked_sums(graph):
        x: Any = graph.equations[index].invars[0].aval
        matches.append(
            Replacement.none(
                graph, index, Finding("norm", f"{x.dtype} {x.shape}", False, "it is masked")
            )
        )
    return matches
