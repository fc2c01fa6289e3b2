"""Makes zero padding and nearest upsampling part of a pass's problem.

After autodiff each shows up three times: before the forward pass, before the weight gradient, and
transposed, as a crop and a sum over windows, after the input gradient.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from .._conv.call import Call
from .._conv.problem import Axis, Pass, Problem, Role, Shape
from .._conv.xla import adjoint_kernel
from .._region.pool_window import repeat
from .._region.primitive import Devices
from .._region.region import wide_dtype
from .._sharding.operation import Cuts
from .constants import scalar_of
from .graph import PASS, Node, Stage, Type
from .notes import Joined
from .partial_sums import sum_windows

_FLOPS_PER_BYTE = 250  # In 16 bits, on an H100.
_LAUNCH_BYTES = 1 << 20  # Moving so few is lost in the time of a launch.
_MOST_TAPS = 512
_AS_WIDE_AS_SUMS = ("bfloat16", "float32", "float64")  # They have the range of their accumulators.
_TRADED: dict[Role, Role] = {"x": "y", "y": "x", "w": "w"}

Zeros = tuple[tuple[int, int], ...]  # By spatial axis.


def _spatial(edges: list[tuple[int, ...]]) -> Zeros | None:
    """The zeros of a padding that only adds to the ends of the spatial axes."""
    is_plain = all(min(low, high) >= 0 and not between for low, high, between in edges)
    if not is_plain or any((*edges[0], *edges[-1])):
        return None
    return tuple((int(low), int(high)) for low, high, _ in edges[1:-1])


def _padding(node: Node) -> Zeros | None:
    is_zero = node.name == "pad" and scalar_of(node.inputs[1]) == 0
    return _spatial(node.params["padding_config"]) if is_zero else None


def _cropping(node: Node) -> Zeros | None:
    """The padding that it takes off."""
    params = node.params
    if node.name == "pad":
        return _spatial([(-low, -high, step) for low, high, step in params["padding_config"]])
    if node.name != "slice" or max(params["strides"] or (1,)) > 1:
        return None
    ends = zip(params["start_indices"], params["limit_indices"], node.inputs[0].shape, strict=True)
    return _spatial([(start, size - limit, 0) for start, limit, size in ends])


def _without(zeros: Zeros, role: Role, call: Call) -> Call:
    axes = tuple(
        dataclasses.replace(a, size=a.size - low - high, low=a.low + low)
        if role == "x"
        else dataclasses.replace(a, out=a.out - low - high, low=a.low - low * a.stride)
        for a, (low, high) in zip(call.problem.axes, zeros, strict=True)
    )
    return dataclasses.replace(call, problem=dataclasses.replace(call.problem, axes=axes))


def _transposed(problem: Problem, factors: Shape) -> Problem:
    """Repeating is spreading out and then a box filter, which merges with the kernel. The layer
    becomes the input gradient of this problem."""
    axes = tuple(
        Axis(
            a.out, a.window + f - 1, a.size // f, f, a.dilation, (a.window - 1) * a.dilation - a.low
        )
        for a, f in zip(problem.axes, factors, strict=True)
    )
    inputs, outputs = problem.out_channels, problem.in_channels
    return dataclasses.replace(problem, axes=axes, in_channels=inputs, out_channels=outputs)


def _obstacle(call: Call, factors: Shape) -> str:
    """Why the layer would be less precise or no faster with the upsampling inside, if so."""
    problem, dtype = call.problem, call.operand_dtype
    if factors[0] > 1 or factors[-1] > 1:
        return "it is not along the layer's spatial axes alone"
    if not call.options.rewrites:
        return "the options forbid rewrites"
    if max(problem.along("stride")) > 1:
        return "the layer is strided or transposed"
    if any(a.dilation > 1 and f > 1 for a, f in zip(problem.axes, factors[1:-1], strict=True)):
        return "the layer is dilated"
    if dtype.name not in _AS_WIDE_AS_SUMS:
        return f"a sum of taps could overflow {dtype}"
    if call.dtype != dtype:
        return f"a sum of taps would be rounded to {dtype}, and the result is {call.dtype}"
    if problem.groups > 1 and not problem.is_depthwise:
        return "a transposed layer with groups is slow"
    merged = _transposed(problem, factors[1:-1])
    spared = 2 * problem.elements("x") + (problem.flops - merged.flops) / _FLOPS_PER_BYTE / 2
    added = 5 * merged.elements("w") - _LAUNCH_BYTES / dtype.itemsize
    if merged.taps > _MOST_TAPS or added > spared:
        return "adding up the kernel's taps would take longer than that saves"
    return ""


def _merge_taps(w: jax.Array, factors: Shape, groups: int) -> jax.Array:
    total = w.astype(wide_dtype(w.dtype))
    for axis, factor in enumerate(factors):
        ends = [[(0, 0, 0)] * w.ndim for _ in range(factor)]
        for shift, edges in enumerate(ends):
            edges[axis] = (shift, factor - 1 - shift, 0)
        first, *others = (lax.pad(total, np.zeros((), total.dtype), edges) for edges in ends)
        total = sum(others, first)
    # Fused with the transpose after it, the sum takes several times as long as the two apart.
    return adjoint_kernel(lax.optimization_barrier(total.astype(w.dtype)), groups)


def _share_taps(merged: jax.Array, factors: Shape, groups: int) -> jax.Array:
    """The transpose of `_merge_taps`."""
    total = lax.optimization_barrier(adjoint_kernel(merged, groups)).astype(
        wide_dtype(merged.dtype)
    )
    for axis, factor in enumerate(factors):
        window = total.shape[axis] - factor + 1
        first, *others = (lax.slice_in_dim(total, i, i + window, axis=axis) for i in range(factor))
        total = sum(others, first)
    return total.astype(merged.dtype)


class _Peeled(NamedTuple):
    call: Call
    tensors: dict[Role, Node]  # Of the old graph: the operands, and what the result replaces.
    factors: Shape  # By which x is upsampled, if it is.
    note: Joined


class IndexMaps(Stage):
    def applies(self) -> bool:
        passes = [node for node in self.old.nodes if node.op is PASS]
        self._peeled = {
            peeled.tensors[peeled.call.pass_.result]: (node, peeled)
            for node in passes
            if (peeled := self._peel(node)).note != Joined()
        }
        return bool(self._peeled)

    def _neighbour(self, node: Node, is_result: bool) -> tuple[Node, Node] | None:
        """The operation beside a tensor, away from the pass, and the tensor on its other side."""
        if is_result:
            return (user, user) if (user := self.old.only_user(node)) else None
        return (node, node.inputs[0]) if node.inputs else None

    def _peel(self, node: Node) -> _Peeled:
        call, factors = node.params["call"], ()
        tensors = dict(zip(call.pass_.operands, node.inputs, strict=True))
        tensors[call.pass_.result] = node
        taken: list[str] = []
        left: list[str] = []
        if any(any(cuts[1:-1]) for cuts in node.params["devices"].cuts):
            return _Peeled(call, tensors, (), Joined())
        for role in ("y", "x"):
            is_result = role == call.pass_.result
            while found := self._neighbour(tensors[role], is_result):
                beside, beyond = found
                if zeros := (_cropping if is_result else _padding)(beside):
                    # Zeros that are upsampled are so many more zeros.
                    pairs = zip(zeros, factors or (1,) * len(zeros), strict=True)
                    zeros = tuple((low * f, high * f) for (low, high), f in pairs)
                    call, tensors[role] = _without(zeros, role, call), beyond
                    taken += [] if "zero padding" in taken else ["zero padding"]
                    continue
                is_upsampling = beside.op is (sum_windows if is_result else repeat)
                if role == "x" and is_upsampling and not factors:
                    if obstacle := _obstacle(call, beside.params["factors"]):
                        left += [] if is_result else [f"nearest upsampling: {obstacle}"]
                    else:
                        factors, tensors[role] = beside.params["factors"][1:-1], beyond
                        taken.insert(0, f"nearest upsampling by {'x'.join(map(str, factors))}")
                        continue
                break
        return _Peeled(call, tensors, factors, Joined(tuple(taken), tuple(left)))

    def visit(self, node: Node) -> Node | None:
        if node not in self._peeled:
            return None
        source, (call, old, factors, note) = self._peeled[node]
        self.new.origin, devices = source.origin, source.params["devices"]
        pass_, problem = call.pass_, call.problem
        tensors = {role: self.made[old[role]] for role in pass_.operands}
        shared = {"factors": factors, "groups": problem.groups}
        if math.prod(factors) > 1:
            merged = _transposed(problem, factors)
            if "w" in tensors:
                type_ = Type(merged.shape("w"), call.operand_dtype)
                tensors["w"] = self.new.apply(_merge_taps, [tensors["w"]], type_, **shared)
            call = dataclasses.replace(call, pass_=Pass(_TRADED[pass_.result]), problem=merged)
            tensors = {_TRADED[role]: tensor for role, tensor in tensors.items()}
            devices = Devices(devices.mode, devices.mesh, _traded(pass_, devices.cuts))
        type_ = Type(call.problem.shape(call.pass_.result), call.dtype)
        inputs = [tensors[role] for role in call.pass_.operands]
        result = self.new.apply(PASS, inputs, type_, call=call, devices=devices)
        result.note = note
        if math.prod(factors) > 1 and pass_ is Pass.WGRAD:
            return self.new.apply(_share_taps, [result], Type(node.shape, node.dtype), **shared)
        return result


def _traded(pass_: Pass, cuts: tuple[tuple[Cuts, ...], ...]) -> tuple[tuple[Cuts, ...], ...]:
    """The operands' cuts, once x and y have traded places, and with them w's channels."""
    swapped = (
        (*own[:-2], own[-1], own[-2]) if role == "w" else own
        for role, own in zip(pass_.operands, cuts, strict=False)
    )
    return tuple(swapped)[::-1]
