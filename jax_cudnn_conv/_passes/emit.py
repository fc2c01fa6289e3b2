"""From a graph to a jaxpr that can be lowered, with no marks left."""

import functools
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, new_jaxpr_eqn
from jax.interpreters import mlir

from .._conv import xla
from .._conv.lowering import refuse_fallback
from .._runtime.marks import unmarked
from .._runtime.x64 import x64_for
from .graph import INPUT, LITERAL, RESULT, Graph, Node, Origin, Type
from .notes import Left

# The first calls a function of arrays. The second gives a value the type that its user expects,
# which differs at most in what it says of shardings.
_APPLY, _RETYPE = Primitive("cudnn_conv_apply"), Primitive("cudnn_conv_retype")
_APPLY.multiple_results = True
_SAME_SHAPES = ("add_any", "clamp", "select_n")  # The other pointwise primitives broadcast.
_NO_MESH = jax.sharding.AbstractMesh((), ())


def _lower_apply(ctx: Any, *operands: Any, function: Any, keywords: Any) -> Any:
    def run(*arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(function(*arrays, **dict(keywords)))

    with x64_for(*ctx.avals_in, *ctx.avals_out):
        return mlir.lower_fun(run)(ctx, *operands)


mlir.register_lowering(_APPLY, _lower_apply)
mlir.register_lowering(_RETYPE, lambda _, operand: [operand])


def _broadcasting(*operands: jax.Array, primitive: Primitive, shape: Any) -> jax.Array:
    return primitive.bind(*(jax.numpy.broadcast_to(operand, shape) for operand in operands))


def _current_context() -> Any:
    return new_jaxpr_eqn([], [], _RETYPE, {}, frozenset()).ctx


@functools.lru_cache(64)
def _unmarked(context: Any) -> Any:
    with context.manager, unmarked():
        return _current_context()


def _plain_equation(equation: JaxprEqn) -> JaxprEqn:
    equation, params = equation.replace(ctx=_unmarked(equation.ctx)), equation.params
    is_convolution = equation.primitive is jax.lax.conv_general_dilated_p
    if is_convolution and any(xla.is_lopsided(*ends) for ends in params["padding"]):
        call = {"function": xla.within_bounds, "keywords": (*params.items(),)}
        return equation.replace(primitive=_APPLY, params=call)
    return equation


def without_marks(jaxpr: Jaxpr) -> Jaxpr:
    """Only takes the marks off, as for platforms other than CUDA."""
    return jaxpr.replace(eqns=list(map(_plain_equation, jaxpr.eqns)))


@functools.lru_cache(4096)
def _plain(shape: Any, dtype: Any) -> Any:
    with jax.sharding.use_abstract_mesh(_NO_MESH), x64_for(Type(shape, dtype)):
        return jax.core.ShapedArray(shape, dtype)


def _source_of(origin: Origin) -> Any:
    """The equation's source, with the names of the calls that it was taken out of."""
    source = origin.equation.source_info
    if not origin.calls:
        return source
    names = source_info_util.NameStack()
    for call in origin.calls:
        names += call.source_info.name_stack
        names = names.extend(f"jit({call.params['name']})") if "name" in call.params else names
    return source.replace(name_stack=names + source.name_stack)


class _Emission:
    def __init__(self) -> None:
        self.equations: list[JaxprEqn] = []
        self.atoms: dict[Node, Any] = {}
        with jax.sharding.use_abstract_mesh(_NO_MESH), unmarked():
            self._context = _current_context()

    def _read(self, node: Node, aval: Any, source: Any) -> Any:
        atom = self.atoms[node]
        if atom.aval == aval:
            return atom
        if isinstance(atom, Literal):
            return Literal(atom.val, aval)
        var = Var(aval)
        self.equations.append(
            JaxprEqn([atom], [var], _RETYPE, {}, frozenset(), source, self._context)
        )
        return var

    def add(self, node: Node) -> None:
        if node.op in (INPUT, LITERAL):
            self.atoms[node] = node.params["var"] if node.op is INPUT else node.note
            return
        if node.op is RESULT:
            self.atoms[node] = self.atoms[node.inputs[0]][node.params["index"]]
            return
        if isinstance(node.note, Left):
            refuse_fallback(node.note.plan)
        written, source = node.origin.equation, _source_of(node.origin)
        types = node.type if isinstance(node.type, list) else [node.type]
        primitive, params = node.op, node.params
        if node.is_original:
            avals = [atom.aval for atom in written.invars]
            effects, context = written.effects, _unmarked(written.ctx)
        else:
            avals = [_plain(used.shape, used.dtype) for used in node.inputs]
            types = [_plain(type_.shape, type_.dtype) for type_ in types]
            effects, context = frozenset(), self._context
            if node.name in _SAME_SHAPES and any(used.shape != node.shape for used in node.inputs):
                primitive, params = _broadcasting, {"primitive": primitive, "shape": node.shape}
            if not isinstance(primitive, Primitive):
                primitive, params = _APPLY, {"function": primitive, "keywords": (*params.items(),)}
        inputs = [self._read(*pair, source) for pair in zip(node.inputs, avals, strict=True)]
        outputs = list(map(Var, types))
        self.equations.append(
            JaxprEqn(inputs, outputs, primitive, params, effects, source, context)
        )
        self.atoms[node] = outputs if isinstance(node.type, list) else outputs[0]


def emit(graph: Graph, like: Jaxpr) -> Jaxpr:
    emission = _Emission()
    for node in graph.nodes:
        emission.add(node)
    return like.replace(eqns=emission.equations, outvars=[emission.atoms[n] for n in graph.outputs])
