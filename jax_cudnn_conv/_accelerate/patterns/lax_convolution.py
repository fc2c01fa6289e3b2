"""An equation of lax's convolution, as the pass of ours that it is."""

from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn

from ..._runtime.options import Options
from ..chain import Chain, Source
from ..graph import Graph, shape_of
from ..lax_equation import LaxConvolution

PRIMITIVES = (lax.conv_general_dilated_p,)


def _is_flipped(graph: Graph, equation: JaxprEqn) -> bool:
    source = graph.producer(equation.invars[1], "rev")
    window = equation.params["dimension_numbers"].rhs_spec[2:]
    return source is not None and sorted(source.params["dimensions"]) == sorted(window)


def _split_off(graph: Graph, value: Any, axis: int) -> int:
    """Into how many parts the transposes and splits that follow a value cut one of its axes."""
    parts = 1
    while (index := graph.only_user(value)) is not None:
        user = graph.equations[index]
        if user.primitive not in (lax.transpose_p, lax.reshape_p):
            break
        old, new = shape_of(value), shape_of(value := user.outvars[0])
        places = (i for i in range(len(old)) if new[:i] + new[i + 2 :] == old[:i] + old[i + 1 :])
        if user.primitive is lax.transpose_p:
            axis = user.params["permutation"].index(axis)
        elif len(new) == len(old) + 1:
            place = next(places, len(old))
            parts *= new[place] if place == axis else 1
            axis += place <= axis
        else:
            break
    return parts


def _members(graph: Graph, equation: JaxprEqn) -> int:
    """lax's `vmap` rule merges its axis into the input's groups, and splits it off the result."""
    lhs, (result,), params = equation.invars[0], equation.outvars, equation.params
    merge = graph.producer(lhs, "reshape")
    if merge is None or len(shape_of(merge.invars[0])) <= len(shape_of(lhs)):
        return 1
    parts = _split_off(graph, result, params["dimension_numbers"].out_spec[1])
    groups = params["feature_group_count"] * params["batch_group_count"]
    return parts if isinstance(parts, int) and parts and groups % parts == 0 else groups


def _transposes(graph: Graph, equation: JaxprEqn) -> bool:
    """Between two layers of ours, the transposes cancel."""
    is_first = equation.params["dimension_numbers"].lhs_spec[:2] == (0, 1)
    return is_first and graph.counts[equation.primitive] == 1


def start(graph: Graph, index: int, options: Options) -> Chain:
    equation = graph.equations[index]
    hints = _is_flipped(graph, equation), _members(graph, equation), _transposes(graph, equation)
    (lhs, rhs), (lhs_spec, _, out_spec) = equation.invars, equation.params["dimension_numbers"]
    return Chain(
        LaxConvolution(equation, options, *hints), Source.of(lhs, lhs_spec[2:]), rhs, options,
        (index,), equation.outvars[0], channel_axis=out_spec[1], batch_axes=(out_spec[0],),
    )  # fmt: skip
