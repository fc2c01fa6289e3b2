"""A restated norm next to a convolution: its moments join the one before, and its backward sums the
input gradient of the one after."""

import dataclasses
from typing import Any

from ..._fusion.primitive import is_convolution
from ..._norm import joined
from ..._norm.primitives import AFFINE, MOMENTS
from ..._runtime.findings import findings_of
from ..._runtime.options import Options
from ..chain import Chain, Moments
from ..graph import Graph, bind, shape_of
from ..matches import Replacement

PRIMITIVES = (AFFINE,)


def with_moments(graph: Graph, chain: Chain) -> Chain:
    """For a chain that has grown all it can."""
    users = (i for i in graph.users[chain.result] if i < len(graph.equations))
    index = next((i for i in users if graph.equations[i].primitive is MOMENTS), None)
    if index is None:
        return chain
    equation, shape = graph.equations[index], shape_of(chain.result)
    rows = equation.params["reduction"].rows
    by_row = [axis for axis in range(rows) if shape[axis] != 1]
    batch = [axis for axis in chain.batch_axes or () if shape[axis] != 1]
    chain = dataclasses.replace(chain, left_out="")
    # A name must be on what is stored, and the sums must be of that too.
    is_bare = not chain.activation and not chain.names and chain.widened_from is None
    if not is_bare or chain.channel_axis != len(shape) - 1 or by_row not in ([], batch):
        return chain
    if not chain.options.fusion or equation.params["options"] != chain.options:
        return chain
    found = Moments(index, equation.outvars[0], rows, bool(by_row), tuple(findings_of(equation)))
    return dataclasses.replace(chain, moments=found)


def replace(graph: Graph, index: int, options: Options) -> Replacement | None:
    equation = graph.equations[index]
    (y,), first = (
        equation.outvars,
        min(graph.users[equation.outvars[0]], default=len(graph.equations)),
    )
    if first == len(graph.equations) or not options.fusion:
        return None
    user = graph.equations[first]
    if not is_convolution(user.primitive) or sum(atom is y for atom in user.invars) != 1:
        return None
    if not any(atom is y for atom in user.invars[:2]):
        return None

    def absorbing(*operands: Any) -> Any:
        return bind(equation, operands, absorb=joined.absorb)[0]

    return Replacement((index,), equation.invars, absorbing, None)
