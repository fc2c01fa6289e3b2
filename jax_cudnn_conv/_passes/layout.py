"""Raises convolutions to passes, and keeps what follows them in their layout, channels last.

Every value of the old graph becomes a view of a node of the new one. Pointwise work and sums run on
that node as it lies, so a transpose is made only where some other operation asks for the value.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from .._conv.call import Call
from .._conv.plan import plan_if_left
from .._conv.primitives import is_convolution, pass_of
from .._conv.problem import Pass
from .._region import halos
from .._region.primitive import Devices
from .._region.region import DTYPES
from .._region.select import sum_obstacle
from .._runtime.options import Options
from .._sharding import explicit
from .._sharding.mode import Mode
from . import phases, slices, upsampling
from .graph import LITERAL, PASS, POINTWISE, RESULT, VIEWS, Graph, Node, Type
from .notes import OWN_CONTEXT, Left
from .partial_sums import complete, max_windows, reduced, summed_over
from .placement import carried_cuts, constraint_on_base
from .raising import LaxConvolution
from .views import Digit, View, by_axis, merged

_WINDOW = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
# The operations that work in any layout: their parameters that name axes, and that go by axis.
_MOVABLE: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "concatenate": (("dimension",), ()),
    "split": (("axis",), ()),
    "rev": (("dimensions",), ()),
    "pad": ((), ("padding_config",)),
    "slice": ((), ("start_indices", "limit_indices", "strides")),
    "reduce_window_max": ((), _WINDOW),
    "reduce_window_min": ((), _WINDOW),
    "reduce_window_sum": ((), _WINDOW),
    "select_and_scatter_add": ((), _WINDOW[:3]),
}


def _inverse(order: Any) -> list[int]:
    return np.argsort(order).tolist()


def _switches_mesh(node: Node) -> bool:
    """Whether it only enters or leaves `auto_axes`, as `jnp.repeat` does under explicit ones."""
    meshes = (each.type.sharding.mesh for each in (node, *node.inputs))
    return node.name == "reshard" and any(mesh.are_all_axes_auto for mesh in meshes)


def _has_one_layer(graph: Graph) -> bool:
    """Between two layers of ours, the transposes cancel. The passes of one layer have tensors of
    equal sizes, and each has dimension numbers of its own."""
    nodes = [node for node in graph.nodes if node.op is lax.conv_general_dilated_p]
    sizes = {tuple(sorted(str(each.size) for each in (node, *node.inputs))) for node in nodes}
    return len(sizes) == 1 and len({n.params["dimension_numbers"] for n in nodes}) == len(nodes)


def _with_channels(node: Node, views: list[View]) -> View | None:
    """Where a position's statistic meets a channel's parameter, the layout of the statistic's own
    tensor. Its base stands for the result, which is yet to be made."""
    for view in views:
        base = view.base
        if not (base.anchor and view.shape and base.shape[-1:] == (1,)):
            continue
        view = view.broadcast(node.shape)
        repeats = [digit.size for digit in view.digits if not digit.stride]
        if len(repeats) != 1 or view.base is not base:
            continue
        result = Node(node.op, (), Type((*base.shape[:-1], *repeats), node.dtype), {}, None)
        result.anchor = base.anchor
        digits = (Digit(size, stride * repeats[0] or 1) for size, stride in view.digits)
        lead = view._replace(base=result, digits=merged(digits))
        placed = (v.broadcast(node.shape).aligned_with(lead).shrunk() for v in views if v.shape)
        if any(each.shape[-1] > 1 for each in placed):
            return lead
    return None


class Layout:
    def __init__(self, old: Graph, mode_for: Callable[..., Mode]) -> None:
        self._old, self._new, self._mode_for = old, Graph(), mode_for
        self._views: dict[Node, View] = {}
        self._copies: dict[Node, Node] = {}  # Of the nodes that stay as they were written.
        self._partial: dict[Node, tuple[View, Devices]] = {}  # Sums that may be summed further.
        self._results: dict[Node, list[View]] = {}
        self._behind: dict[Node, View] = {}  # What a new node was made from.
        self._has_one_layer = _has_one_layer(old)

    def run(self) -> Graph:
        for node in self._old.nodes:
            self._new.origin = node.origin
            if (view := self._visit(node)) is not None:
                self._views[node] = view
            elif node not in self._partial and node not in self._results:
                self._copy(node)
        self._new.outputs = list(map(self._value, self._old.outputs))
        return self._new

    def _copy(self, node: Node) -> Node:
        self._copies[node] = slices.copy(self._new, node, list(map(self._value, node.inputs)))
        return self._copies[node]

    def _view(self, node: Node) -> View:
        if node not in self._views:
            if node in self._partial:
                view, devices = self._partial[node]
                self._views[node] = complete(view, node.dtype, self._options(node, view), devices)
            else:
                self._views[node] = View.of(self._new, self._copies[node])
        return self._views[node]

    def _value(self, node: Node) -> Node:
        return self._copies.get(node) or self._made(self._view(node))

    def _made(self, view: View) -> Node:
        node = view.value()
        if node is not view.base:
            self._behind[node] = view
        return node

    def _options(self, node: Node, view: View) -> Options | None:
        return node.origin.options or view.base.anchor

    def _may_sum(self, node: Node, view: View) -> bool:
        """Whether a kernel of ours could take sums of such a tensor."""
        options, base = self._options(node, view), view.base
        if not options or len(base.shape) < 2:
            return False
        return not sum_obstacle(base.shape, np.dtype(DTYPES[-1]), False, options)

    def _visit(self, node: Node) -> View | None:
        if node.op is RESULT and node.inputs[0] in self._results:
            return self._results[node.inputs[0]][node.params["index"]]
        if not node.is_original:
            return self._moved(node) if node.op in (halos.add_halos, halos.fold_halos) else None
        if is_convolution(node.op):
            return self._convolution(node)
        if not node.origin.is_open or self._continues_a_sum(node):
            return None
        if node.name in VIEWS or _switches_mesh(node):
            view = self._rearranged(node, self._view(node.inputs[0]))
            if not view.base.anchor:
                self._behind.setdefault(self._copy(node), view)
            return view
        if node.name in POINTWISE:
            return self._pointwise(node)
        if node.name == "reduce_max":
            return self._maximum(node)
        if found := upsampling.as_window_sum(node):
            source, factors = found
            return upsampling.repeated_along_all(self._view(source), factors)
        if self._is_average_pooling(node):
            return None
        if node.name in _MOVABLE:
            return self._moved(node)
        if node.name == "sharding_constraint":
            return constraint_on_base(node, self._view(node.inputs[0]))
        if node.origin.options and node.origin.options.fusion:
            if along := upsampling.as_gather(node):
                return upsampling.repeated(self._view(node.inputs[0]), *along)
            if along := upsampling.as_scatter(node):
                (axis, factor), updates = along, node.inputs[2]
                view = self._view(updates)
                shape = (*node.shape[: axis + 1], factor, *node.shape[axis + 1 :])
                devices = self._devices(updates, view)
                self._sum(node, view.reshape(*shape), (axis + 1,), devices)
        return None

    def _rearranged(self, node: Node, view: View) -> View:
        params = node.params
        if node.name == "reshard":
            return view
        if node.name == "broadcast_in_dim":
            return view.broadcast(node.shape, list(map(int, params["broadcast_dimensions"])))
        if node.name == "tile":
            view, axes = view.split()
            pairs = zip(params["reps"], axes, strict=True)
            return view.with_axes([(Digit(count, 0), *axis) for count, axis in pairs])
        if node.name == "transpose":
            return view.transpose(params["permutation"])
        if node.name == "reshape" and params["dimensions"] is not None:
            view = view.transpose(params["dimensions"])
        return view.reshape(*node.shape)

    def _continues_a_sum(self, node: Node) -> bool:
        """Autodiff often takes one sum in several steps, with reshapes and casts between."""
        if node.name not in VIEWS and node.name not in ("reduce_sum", "convert_element_type"):
            return False
        source = node.inputs[0]
        if source in self._partial and self._old.only_user(source):
            view, devices = self._partial[source]
            if node.name == "reduce_sum":
                return self._sum(node, view, node.params["axes"], devices)
            keeps_order = [n for n in node.shape if n > 1] == [n for n in source.shape if n > 1]
            axes = node.params.get("broadcast_dimensions", ())
            is_reshape = node.name == "reshape" and node.params["dimensions"] is None
            is_padded = node.name in ("squeeze", "broadcast_in_dim") and sorted(axes) == [*axes]
            is_cast = node.name == "convert_element_type" and node.dtype.name in DTYPES
            if is_reshape or is_cast or (is_padded and keeps_order):
                self._partial[node] = view.reshape(*node.shape), devices
                return True
        if node.name != "reduce_sum" or not jax.numpy.issubdtype(node.dtype, np.floating):
            return False
        view = self._view(source)
        if not (view.base.anchor or self._may_sum(node, view)):
            return False
        return self._sum(node, view, node.params["axes"], self._devices(source, view))

    def _maximum(self, node: Node) -> View | None:
        view = self._view(node.inputs[0])
        if node.dtype.name not in DTYPES or not (view.base.anchor or self._may_sum(node, view)):
            return None
        rest = summed_over(view, node.params["axes"])
        return rest and reduced(rest, max_windows, self._options(node, view))

    def _is_average_pooling(self, node: Node) -> bool:
        """If its windows tile the tensor, it is taken as a sum like any other."""
        if not (factors := upsampling.tiling_of(node)):
            return False
        source = node.inputs[0]
        view, sizes = self._view(source), sum(zip(node.shape, factors, strict=True), ())
        windows = range(1, len(sizes), 2)
        return bool(view.base.anchor) and self._sum(
            node, view.reshape(*sizes), windows, self._devices(source, view)
        )

    def _sum(self, node: Node, view: View, axes: Any, devices: Devices) -> bool:
        if (rest := summed_over(view, axes)) is None:
            return False
        self._partial[node] = rest, devices
        return True

    def _devices(self, node: Node, view: View) -> Devices:
        """How an operation on the base of that view of the node gets onto the devices."""
        if (mode := self._mode_for(node.type)) is not Mode.EXPLICIT:
            return Devices(mode)
        cuts = carried_cuts(node.type, view, View.of(self._new, view.base))
        return Devices(mode, explicit.mesh_of(node.type), (cuts,))

    def _pointwise(self, node: Node) -> View | None:
        views = [self._view(used) for used in node.inputs]
        whole = [view for view in views if view.shape == node.shape and view.shape]
        if len(views) == 1 and whole and (views[0].repeats or views[0].base.anchor):
            lead, inputs = views[0], [views[0].base]
        elif found := self._lead(node, whole) or _with_channels(node, views):
            lead = found
            inputs = [
                self._operand(v.broadcast(node.shape).aligned_with(lead).shrunk() if v.shape else v)
                for v in views
            ]
        elif any(view.repeats for view in whole):
            # All of its operands may repeat along some axes, and then so does its result.
            inputs = [self._operand(view.shrunk()) for view in views]
            shape = np.broadcast_shapes((1,) * len(node.shape), *(used.shape for used in inputs))
            if shape == node.shape:
                return None
            shape = shape if any(used.shape for used in inputs) else ()
            small = self._new.apply(node.op, inputs, Type(shape, node.dtype), **node.params)
            return View.of(self._new, small).broadcast(node.shape, range(len(shape)))
        else:
            return None
        base = self._new.apply(node.op, inputs, Type(lead.base.shape, node.dtype), **node.params)
        base.anchor = lead.base.anchor
        return lead._replace(base=base)

    def _operand(self, view: View) -> Node:
        """lax broadcasts a scalar as it does axes of size 1."""
        return view.base if view.base.shape == () == view.digits else view.value()

    def _lead(self, node: Node, views: list[View]) -> View | None:
        """The operand in whose layout a pointwise operation runs, unless it stays as it is."""
        anchored = [view for view in views if view.base.anchor]
        if dense := [view for view in anchored if not view.repeats]:
            return max(dense, key=lambda view: view.base.number)
        for view in anchored:
            if view.shrunk().shape == view.shape:  # It is upsampled.
                order = view.memory_order()
                base = view.transpose(order).value()
                base.anchor = view.base.anchor
                return View.of(self._new, base).transpose(_inverse(order))
        return next((v for v in views if v.is_reshape and self._may_sum(node, v)), None)

    def _moved(self, node: Node) -> View | None:
        views = [self._view(used) for used in node.inputs]
        if (lead := next((view for view in views if view.base.anchor), None)) is None:
            return None
        order, params = lead.memory_order(), dict(node.params)
        pooled = [i for i in order if params.get("window_dimensions", [1] * len(order))[i] > 1]
        if pooled != sorted(pooled):  # The order of the taps decides a tie.
            return None
        naming, going_by = ((), ("halos",)) if "halos" in params else _MOVABLE[node.name]
        for name in naming:
            axes = params[name]
            params[name] = tuple(map(order.index, axes)) if np.ndim(axes) else order.index(axes)
        for name in going_by:
            params[name] = params[name] and tuple(params[name][i] for i in order)
        inputs = [self._made(view.transpose(order) if view.shape else view) for view in views]
        has_several = isinstance(node.type, list)
        types = [
            Type(tuple(aval.shape[i] for i in order), aval.dtype)
            for aval in (node.type if has_several else [node.type])
        ]
        moved = self._new.apply(node.op, inputs, types if has_several else types[0], **params)
        results = []
        for base in self._new.results(moved) if has_several else [moved]:
            base.anchor = lead.base.anchor
            results.append(View.of(self._new, base).transpose(_inverse(order)))
        if has_several:
            self._results[node] = results
        return None if has_several else results[0]

    def _convolution(self, node: Node) -> View | None:
        written, dtype = None, node.inputs[0].dtype
        if pass_ := pass_of(node.op):
            call, sources = Call(pass_, operand_dtype=dtype, **node.params), node.inputs
        elif options := node.origin.options:
            written = LaxConvolution(self._old, node, self._has_one_layer)
            call = Call(written.pass_, written.problem, dtype, node.dtype, options)
            sources = written.sources
        else:
            return None
        types = [atom.aval for atom in node.origin.equation.invars]
        mode = self._mode_for(*types)
        is_closed = not node.origin.is_open
        if plan := plan_if_left(call, mode, OWN_CONTEXT if is_closed else ""):
            self._copy(node).note = Left(plan)
            self._results[node] = []
            return None
        views, devices = [self._view(source) for source in sources], Devices(mode)
        if mode is Mode.EXPLICIT:
            given = [View.of(self._new, source) for source in sources]
            placed = written.operands(given, lambda w: w) if written else given
            cuts = tuple(_cuts_of(types, given, view) for view in placed)
            devices = Devices(mode, explicit.mesh_of(*types), cuts)
        a, b = map(self._padded_last, written.operands(views) if written else views)
        if written and written.spread:
            base = phases.weight_gradient(self._new, call, written.spread, a, b, devices)
        else:
            type_ = Type(call.problem.shape(call.pass_.result), call.dtype)
            base = self._new.apply(PASS, [a, b], type_, call=call, devices=devices)
        base.anchor = None if call.pass_ is Pass.WGRAD else call.options
        result = View.of(self._new, base)
        return written.result(result) if written else result

    def _padded_last(self, view: View) -> Node:
        """The view's value, with any padding after the transposes, where a pass can take it."""
        base, axes = view.base, by_axis(view.digits, view.shape)
        if base.name != "pad" or axes is None or base.inputs[0].op is LITERAL:
            return view.value()
        own = by_axis(View.of(self._new, base).digits, base.shape) or []
        config, inner = base.params["padding_config"], base.inputs[0]
        places = [own.index(axis) if axis and axis in own else None for axis in axes]
        order = [i for i in places if i is not None]
        others = [i for i in range(len(own)) if i not in order]
        if view.repeats or any(base.shape[i] > 1 or inner.shape[i] != 1 for i in others):
            return view.value()
        if any(any(config[i]) for i in others) or not math.prod(inner.shape):
            return view.value()
        source = self._behind.get(inner) or View.of(self._new, inner)
        shape = (1 if i is None else inner.shape[i] for i in places)
        source = source.transpose((*order, *others)).reshape(*shape)
        config = tuple((0, 0, 0) if i is None else config[i] for i in places)
        inputs, type_ = [self._padded_last(source), base.inputs[1]], Type(view.shape, base.dtype)
        return self._new.apply(lax.pad_p, inputs, type_, padding_config=config)


def _cuts_of(types: list[Any], given: list[View], placed: View) -> Any:
    for type_, view in zip(types, given, strict=True):
        if view.base is placed.base:
            return carried_cuts(type_, view, placed)
    return ((),) * len(placed.shape)
