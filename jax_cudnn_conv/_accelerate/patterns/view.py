"""A reshape or a transpose after a layer, or one of those or a cast before it."""

import operator
from functools import partial
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from ..._runtime.x64 import x64_for
from ..._sharding.explicit import cuts_of, parts_of, spec_of
from ..chain import Chain, Source, View
from ..graph import Graph, bind, shape_of
from ..views import (
    RESHAPES,
    Space,
    is_reshape,
    keeps_sharding,
    resized,
    same_axis,
    same_run,
    space_before,
)

_IN_PLACE = ("convert_element_type", "pvary", "reshard")
_MOST_VIEWS = 16  # Each nests a call in a `Deferred`.


def join(graph: Graph, chain: Chain) -> Chain | str | None:
    """It must keep the channels on an axis of their own."""
    if chain.activation or (index := graph.only_user(chain.result)) is None:
        return None
    equation, batch = graph.equations[index], chain.batch_axes
    if len(chain.views) == _MOST_VIEWS:
        return None
    if equation.primitive.name == "transpose":
        order = equation.params["permutation"]
        view: View = operator.methodcaller("transpose", order)
        axis, batch = order.index(chain.channel_axis), batch and tuple(map(order.index, batch))
    elif is_reshape(equation):
        old, new = shape_of(chain.result), shape_of(equation.outvars[0])
        view = operator.methodcaller("reshape", new)
        axis, batch = same_axis(old, chain.channel_axis, new), batch and same_run(old, batch, new)
        if axis is None:
            return "a reshape after it mixes the channels with another axis"
        if not keeps_sharding(chain.aval, equation.outvars[0].aval):
            return "a reshape after it changes the sharding"
    else:
        return None
    return chain.extended(
        graph,
        index,
        channel_axis=axis,
        batch_axes=batch and tuple(other for other in batch if other != axis),
        views=(*chain.views, view),
        residual_views=() if chain.residual is None else (*chain.residual_views, view),
        has_gained=False,
    )


def _on_smaller(equation: JaxprEqn, before: Space, after: Space, x: jax.Array) -> jax.Array:
    """Runs it on the array before that is padded or upsampled."""
    params = equation.params
    shape = resized(shape_of(equation.outvars[0]), after, x.shape, before)
    changes: dict[str, Any] = {key: shape for key in ("shape", "new_sizes") if key in params}
    if sharding := params.get("dst_sharding"):
        parts, cuts = parts_of(sharding.mesh), cuts_of(equation.outvars[0].aval)
        even = [
            own if n % (parts(own) or 1) == 0 else () for n, own in zip(shape, cuts, strict=True)
        ]
        changes |= {} if even == cuts else {"dst_sharding": sharding.update(spec=spec_of(even))}
    with equation.ctx.manager, x64_for(x, equation.outvars[0].aval):
        return bind(equation, [x], **changes)[0]


def _only_rounds(graph: Graph, equation: JaxprEqn) -> bool:
    """Whether it ends a cast down and up again. That is written for its rounding, which in the
    gradient must come before an upsampling's sum."""
    down = graph.producer(equation.invars[0], "convert_element_type")
    if down is None or equation.primitive.name != "convert_element_type":
        return False
    types: list[Any] = [atom.aval for atom in (*down.invars, *down.outvars, *equation.outvars)]
    first, middle, last = (aval.dtype.itemsize for aval in types)
    return middle < min(first, last)


def precede(graph: Graph, source: Source) -> Source | None:
    equation = graph.producer(source.atom, *_IN_PLACE, "transpose", *RESHAPES)
    if equation is None or graph.only_user(source.atom) is None or len(source.views) == _MOST_VIEWS:
        return None
    name, space = equation.primitive.name, source.space
    if name == "transpose":
        space = tuple(None if a is None else equation.params["permutation"][a] for a in space)
    elif is_reshape(equation):
        space = space_before(shape_of(equation.invars[0]), shape_of(source.atom), space)
    elif name not in _IN_PLACE or _only_rounds(graph, equation):
        return None
    views = (partial(_on_smaller, equation, space, source.space), *source.views)
    index = graph.index_of(source.atom)
    return source.before(graph, index, space=space, views=views, has_gained=False)
