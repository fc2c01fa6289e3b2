"""An equation of lax's convolution, as the pass of ours that it is."""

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


def _is_mapped(graph: Graph, equation: JaxprEqn) -> bool:
    """lax's `vmap` rule merges its axis into the input's groups, and splits it off the result."""
    lhs, (result,) = equation.invars[0], equation.outvars
    merge, index = graph.producer(lhs, "reshape"), graph.only_user(result)
    if merge is None or index is None or graph.equations[index].primitive is not lax.reshape_p:
        return False
    rank = len(shape_of(lhs))
    return (
        min(len(shape_of(merge.invars[0])), len(shape_of(graph.equations[index].outvars[0]))) > rank
    )


def _transposes(graph: Graph, equation: JaxprEqn) -> bool:
    """Between two layers of ours, the transposes cancel."""
    is_first = equation.params["dimension_numbers"].lhs_spec[:2] == (0, 1)
    return is_first and graph.counts[equation.primitive] == 1


def start(graph: Graph, index: int, options: Options) -> Chain:
    equation = graph.equations[index]
    hints = _is_flipped(graph, equation), _is_mapped(graph, equation), _transposes(graph, equation)
    (lhs, rhs), (lhs_spec, _, out_spec) = equation.invars, equation.params["dimension_numbers"]
    return Chain(
        LaxConvolution(equation, options, *hints), Source.of(lhs, lhs_spec[2:]), rhs, options,
        (index,), equation.outvars[0], channel_axis=out_spec[1], batch_axes=(out_spec[0],),
    )  # fmt: skip
