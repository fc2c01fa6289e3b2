"""How an operation gets onto the devices of its program."""

import enum
from typing import Any

import jax
from jax.interpreters import mlir

from .explicit import mesh_of


class Mode(enum.Enum):
    """A value that is a text says why XLA's convolution has to run."""

    WHOLE = enum.auto()  # On one device, or on a shard that `shard_map` has made.
    EXPLICIT = enum.auto()
    AUTOMATIC = enum.auto()
    PARTLY_MANUAL = "shard_map leaves some mesh axes automatic"
    EXPORTED = "automatic mesh axes need a callback, which an exported program cannot hold"
    GSPMD = "Shardy is switched off"

    @property
    def obstacle(self) -> str:
        return self.value if isinstance(self.value, str) else ""


def _free_axes(mesh: Any, manual: Any) -> set[Any]:
    return {name for name, size in mesh.shape.items() if size > 1 and name not in manual}


def mode_by_types(*avals: Any) -> Mode:
    """The mode as far as the operands' types tell. They lack a mesh if only `jit`'s arguments name
    it."""
    mesh = mesh_of(*avals)
    free = _free_axes(mesh, mesh.manual_axes)
    if not free:
        return Mode.WHOLE
    if free <= {*mesh.explicit_axes}:
        return Mode.EXPLICIT
    return _automatic(bool(mesh.manual_axes))


def _automatic(is_partly_manual: bool) -> Mode:
    if is_partly_manual:
        return Mode.PARTLY_MANUAL
    return Mode.AUTOMATIC if getattr(jax.config, "jax_use_shardy_partitioner", True) else Mode.GSPMD


def mode_in_module(module: Any, *avals: Any) -> Mode:
    context = module.axis_context
    is_mapped = isinstance(context, mlir.SPMDAxisContext)
    if not (
        _free_axes(context.mesh, context.manual_axes) if is_mapped else context.num_devices > 1
    ):
        return Mode.WHOLE
    mode = mode_by_types(*avals)
    if mode is Mode.WHOLE:
        mode = _automatic(is_mapped)
    is_exported = module.lowering_parameters.for_export
    return Mode.EXPORTED if mode is Mode.AUTOMATIC and is_exported else mode
