"""What `accelerate` recognises, with a file for each thing. A new one joins a list below."""

from collections.abc import Callable

from jax.extend.core import Primitive

from ..._runtime.options import Options
from ..chain import Chain, Source
from ..graph import Graph
from ..matches import Match
from . import (
    activation,
    bias,
    casts,
    lax_convolution,
    name,
    norm,
    own_convolution,
    padding,
    pooling,
    residual,
    upsampling,
    view,
)

# By the primitive of an equation. Each takes its index, and starts a chain there, or not.
RAISED: dict[Primitive, Callable[[Graph, int, Options], Chain | None]] = {
    primitive: pattern.start
    for pattern in (lax_convolution, own_convolution)
    for primitive in pattern.PRIMITIVES
}

# Likewise, for what needs no convolution.
REPLACED: dict[Primitive, Callable[[Graph, int, Options], Match | None]] = {
    primitive: pattern.replace
    for pattern in (norm, pooling, upsampling)
    for primitive in pattern.PRIMITIVES
}

# Each returns a longer chain; or says why it cannot, if it nearly matched; or returns None.
NEIGHBOURS: tuple[Callable[[Graph, Chain], Chain | str | None], ...] = (
    activation.join,
    bias.join,
    residual.join,
    casts.join,
    name.join,
    view.join,
)

# Likewise, for an earlier source.
PREDECESSORS: tuple[Callable[[Graph, Source], Source | str | None], ...] = (
    padding.precede,
    upsampling.precede,
    view.precede,
)
