"""Finds the steps that only a region that goes by cells can compute.

Those are reductions over a position's channels and the arithmetic on their results, pooling and its
gradients, and padding with halos and its gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax import lax

from .._conv.problem import Shape
from .._region import halos, pool_window
from .._region.bits import pack_bits
from .._region.pool_window import Axis, is_dilated, repeat
from .._region.primitive import Devices
from .._region.region import DTYPES, Geometry
from .._region.select import cell_obstacle
from .._sharding.mode import Mode
from .graph import PASS, Graph, Node
from .partial_sums import max_windows, sum_windows
from .pooling import axes_of
from .steps import is_pointwise, is_small

_REDUCTIONS = {sum_windows: "sum", max_windows: "max"}
_POOLING = {
    pool_window.largest: "window_max",
    pool_window.winner: "window_winner",
    pool_window.spread: "spread",
}
_PADDING = {halos.add_halos: "pad", halos.fold_halos: "folded"}
# These two are operands of a region, which reads their inputs from memory.
LOADS = ("spread", "folded")


class CellStep(NamedTuple):
    name: str  # The instruction's. It is empty for pointwise work.
    geometry: Geometry | None = None


def _tiling(whole: Shape, factors: Shape) -> Geometry:
    return Geometry(tuple(Axis(n, f, f) for n, f in zip(whole, factors, strict=True)))


def _mixing_step(node: Node) -> CellStep | None:
    params = node.params
    if node.op in _REDUCTIONS:
        whole, (*others, last) = node.inputs[0].shape, params["factors"]
        if last == whole[-1] > 1 == max(others, default=1):
            return CellStep(f"channel_{_REDUCTIONS[node.op]}")
        return CellStep(f"window_{_REDUCTIONS[node.op]}", _tiling(whole, params["factors"]))
    if node.op is repeat:
        return CellStep("repeat", _tiling(node.shape, params["factors"]))
    if node.op is pack_bits:
        return CellStep("pack")
    if node.op in _POOLING:
        return CellStep(_POOLING[node.op], Geometry(params["axes"]))
    if node.op in _PADDING:
        return CellStep(_PADDING[node.op], Geometry(halos=params["halos"]))
    if node.op is lax.reduce_window_max_p and node.origin.is_open and not is_dilated(params):
        return CellStep("window_max", Geometry(axes_of(node.inputs[0].shape, params)))
    return None


class Cells:
    """`steps` has those of a graph that our kernel can take."""

    def __init__(self, graph: Graph, mode_for: Callable[..., Mode]) -> None:
        self.steps: dict[Node, CellStep] = {}
        # Those with one value for all of a position's channels.
        self.by_position: set[Node] = set()
        self._mode_for = mode_for
        self._passes = [node for node in graph.nodes if node.op is PASS]
        for node in graph.nodes:
            if step := _mixing_step(node):
                if not self._may_take(node, step, graph):
                    continue
            elif self.by_position.isdisjoint(node.inputs) or not self._is_pointwise(node):
                continue
            self.steps[node] = step or CellStep("")
            if node.shape[-1] == 1:
                self.by_position.add(node)

    def _is_pointwise(self, node: Node) -> bool:
        return (
            is_pointwise(node)
            and all(
                is_small(used)
                or used in self.by_position
                or (used.shape == node.shape and node.shape[-1] > 1)
                for used in node.inputs
            )
            and all(
                used.shape[:-1] == node.shape[:-1]
                for used in self.by_position.intersection(node.inputs)
            )
        )

    def _may_take(self, node: Node, step: CellStep, graph: Graph) -> bool:
        source, geometry = node.inputs[-1], step.geometry
        options = node.origin.options or node.anchor
        whole = geometry.whole if geometry else source.shape
        if not options or len(whole) < 3 or is_small(source) or is_small(node) or whole[-1] == 1:
            return False
        if step.name == "repeat" and not any(u and is_pointwise(u) for u in graph.users[node]):
            return False  # XLA fuses it with whatever reads it.
        if step.name == "pack":
            return True  # `masks.py` has made sure.
        if source.dtype.name not in DTYPES or not (devices := self.devices(node)):
            return False
        # The partitioner may split an image, and would then have to gather it for us.
        if geometry and devices.mode is Mode.AUTOMATIC:
            return False
        return not cell_obstacle(whole, source.dtype, geometry, options)

    def devices(self, node: Node) -> Devices | None:
        """How a region with that node gets onto the devices. Under explicit mesh axes, it divides
        the batch as the passes do, provided that they divide nothing else."""
        written = node.origin.equation
        mode = self._mode_for(*(atom.aval for atom in (*written.invars, *written.outvars)))
        if mode is not Mode.EXPLICIT:
            return None if mode.obstacle else Devices(mode)
        placements = {
            (devices.mesh, cuts[0], any(cuts[1:]), used.shape[0])
            for each in self._passes
            if (devices := each.params["devices"]).mode is mode
            for role, used, cuts in zip(
                each.params["call"].pass_.operands, each.inputs, devices.cuts, strict=True
            )
            if role != "w"
        }
        if len(placements) != 1:
            return None
        ((mesh, batch, has_others, size),) = placements
        if has_others or size != node.shape[0]:
            return None
        return Devices(mode, mesh, ((batch, *[()] * (len(node.shape) - 1)),))
