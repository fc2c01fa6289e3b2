"""A convolution of a jaxpr, with the equations around it that have become part of its call."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from .._fusion.activations import Fusable
from .._fusion.deferred import Deferred
from .._fusion.epilogue import Epilogue, widest
from .._fusion.prologue import Prologue
from .._norm.joined import WithMoments
from .._norm.primitives import constant_moments
from .._runtime.findings import Finding, reporting
from .._runtime.options import Options
from .._sharding.explicit import reshard_like
from .affine import Shift, bias_of
from .graph import Graph
from .matches import Read
from .views import Space

# A reshape, a transpose or the like, of an array or a `Deferred`.
View = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Source:
    """The input of a convolution, as far back as that has been followed."""

    atom: Any
    space: Space
    prologue: Prologue
    views: tuple[View, ...] = ()  # They lead from it to the operand, but for the prologue.
    indices: tuple[int, ...] = ()  # Of the equations that it has been followed through.
    has_gained: bool = True  # As in `Chain`.
    left_out: str = ""

    @classmethod
    def of(cls, atom: Any, space: Any) -> "Source":
        return cls(atom, tuple(space), Prologue.empty(len(space)))

    def before(self, graph: Graph, *indices: int, **changes: Any) -> "Source":
        """Through those equations, of which the last has the new source as its first operand."""
        atom = graph.equations[indices[-1]].invars[0]
        changes = {"has_gained": True, "indices": (*self.indices, *indices), **changes}
        return dataclasses.replace(self, atom=atom, **changes)


class Moments(NamedTuple):
    """Of a chain's result, for a norm."""

    equation: int  # Its index.
    result: Var
    rows: int
    by_example: bool
    findings: tuple[Finding, ...]


@dataclasses.dataclass(frozen=True)
class Chain:
    convolve: Callable[[jax.Array, jax.Array, Prologue], Deferred]
    source: Source
    weights: Any
    options: Options
    own_indices: tuple[int, ...]  # Of the convolution and the equations after it, in order.
    result: Var
    channel_axis: int
    batch_axes: tuple[int, ...] | None  # From the outermost in, unless they are mixed with others.
    views: tuple[View, ...] = ()
    shifts: tuple[Shift, ...] = ()
    residual: Any = None
    residual_views: tuple[View, ...] = ()  # Those that come after it.
    activation: Fusable = dataclasses.field(default_factory=Fusable)
    names: tuple[str, ...] = ()
    widened_from: np.dtype | None = None  # The sums' dtype, while they are cast to float32.
    is_wide: bool = False  # Whether anything has joined in that time.
    must_narrow: bool = False  # Whether that is only worth it if they are cast back.
    # False after an equation that is only worth taking in for the sake of a later one.
    has_gained: bool = True
    left_out: str = ""  # Why no more joined.
    moments: Moments | None = None

    @property
    def aval(self) -> Any:
        return self.result.aval

    @property
    def indices(self) -> tuple[int, ...]:
        first, *others = self.own_indices
        return (first, *self.source.indices, *(others or [first]))

    @property
    def inputs(self) -> list[Any]:
        terms = [shift.term.atom for shift in self.shifts]
        return [
            self.source.atom,
            self.weights,
            *terms,
            *[self.residual] * (self.residual is not None),
        ]

    @property
    def also(self) -> tuple[int, ...]:
        return (self.moments.equation,) if self.moments else ()

    @property
    def awaits_cast(self) -> bool:
        return self.must_narrow and self.widened_from is not None

    def extended(self, graph: Graph, *indices: int, **changes: Any) -> "Chain":
        """By those equations, of which the last has the new result."""
        result = graph.equations[indices[-1]].outvars[0]
        computes = not changes.keys().isdisjoint(("shifts", "residual", "activation"))
        defaults: dict[str, Any] = {
            "has_gained": True,
            "is_wide": self.is_wide or (computes and self.widened_from is not None),
            "own_indices": (*self.own_indices, *indices),
        }
        return dataclasses.replace(self, result=result, **defaults | changes)

    def run(self, read: Read) -> list[jax.Array]:
        x = read(self.source.atom)
        for view in self.source.views:
            x = view(x)
        y = self.convolve(x, read(self.weights), self.source.prologue)
        # In 16 bits, a small shift would be lost beside a large one that y may then cancel.
        dtype = widest(y.dtype, np.float32) if self.is_wide or self.shifts[1:] else y.dtype
        for view in self.views:
            y = view(y)
        bias = bias_of(self.shifts, read, dtype)
        if bias is None and self.is_wide:  # A float32 bias makes the whole epilogue so.
            bias = jnp.asarray(np.zeros(y.shape[self.channel_axis], dtype))
        epilogue = Epilogue(
            bias=bias,
            residual=None if self.residual is None else jnp.asarray(read(self.residual)),
            activation=self.activation,
            dtype=self.aval.dtype,
            left_out=(self.source.left_out, self.left_out),
            names=self.names,
        )
        for view in self.residual_views:
            epilogue = epilogue.map_residual(view)
        if self.moments is None:
            return [y.finish(epilogue)]
        carrier = WithMoments(rows=int(self.moments.by_example), findings=self.moments.findings)
        result = y.finish(dataclasses.replace(epilogue, carrier=carrier))
        if carrier.moments is None:
            with reporting(*self.moments.findings):
                return [result, constant_moments(result, self.moments.rows, self.options)]
        small: Any = self.moments.result.aval
        return [result, reshard_like(carrier.moments.reshape(small.shape), small)]
