"""A call of ours that is there already, from Flax's hook or our layers, and can take more in."""

import dataclasses
from typing import Any

import jax

from ..._conv import primitives
from ..._conv.problem import Pass, Role
from ..._fusion.deferred import Deferred
from ..._fusion.primitive import FUSED, pass_of
from ..._fusion.prologue import Prologue
from ..._runtime.options import Options
from ..affine import Shift, Thin
from ..chain import Chain, Source
from ..graph import Graph, shape_of

PRIMITIVES = (FUSED, *(primitives.PRIMITIVES[pass_] for pass_ in (Pass.FPROP, Pass.DGRAD)))


def start(graph: Graph, index: int, options: Options) -> Chain | None:
    equation = graph.equations[index]
    params, (result,) = equation.params, equation.outvars
    pass_, problem = pass_of(equation.primitive, params), params["problem"]
    assert pass_ is not None
    role: Role = "x" if pass_ is Pass.FPROP else "y"
    tensors = dict(zip(pass_.operands, equation.invars, strict=False))
    channel_axis, terms = problem.rank + 1, dict[str, Any]()
    if form := params.get("epilogue"):
        bias, *residual = equation.invars[2:]
        axes = (0, channel_axis) if form.terms[0].by_example else (channel_axis,)
        thin = Thin(bias, tuple(axis for axis in axes if shape_of(result)[axis] != 1))
        terms = {
            "shifts": (Shift("add", thin, shape_of(result), axes),),
            "residual": next(iter(residual), None),
            "activation": form.activation,
            "names": form.names,
            "is_wide": any(term.dtype != params["dtype"] for term in form.terms),
        }
        if form.dtype != params["dtype"]:
            return None

    def convolve(source: jax.Array, w: jax.Array, prologue: Prologue) -> Deferred:
        arrays: dict[str, Any] = {role: source, "w": w}
        unhooked = dataclasses.replace(problem, hooked=False)
        y = prologue.defer(role, pass_, unhooked, params["dtype"], params["options"], **arrays)
        sharding = result.aval.sharding  # type: ignore[attr-defined]
        return y.reshard(sharding if sharding.mesh.explicit_axes else None, -1)

    return Chain(
        convolve, Source.of(tensors[role], range(1, channel_axis)), tensors["w"], params["options"],
        (index,), result, channel_axis, batch_axes=(0,), **terms,
    )  # fmt: skip
