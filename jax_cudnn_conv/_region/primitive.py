"""The primitive that the pass leaves for a convolution, a region or both. It is only lowered."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .._conv.call import Call
from .._conv.pieces import Pieces
from .._conv.problem import Shape
from .._runtime.jax_private import with_numbered_devices
from .._runtime.options import Options
from .._runtime.x64 import x64_for
from .._sharding import automatic, explicit
from .._sharding.mode import Mode
from .._sharding.operation import Cuts
from .region import SMALL, Region
from .select import plan_in_pieces, run_in_call, run_in_xla, run_on_cuda
from .shard import Run, Sharded

FUSED = Primitive("cudnn_conv_fused")
FUSED.multiple_results = True


class Devices(NamedTuple):
    """Under explicit mesh axes, it has the cuts of a pass's operands, or of a region's tensors."""

    mode: Mode
    mesh: Any = None
    cuts: tuple[tuple[Cuts, ...], ...] = ()


@dataclasses.dataclass(frozen=True)
class Fused:
    """Its small operands and its sums have the rank of a whole tensor, with axes of size 1."""

    call: Call | None
    region: Region | None
    options: Options
    shape: Shape
    devices: Devices
    pieces: Pieces = Pieces()  # noqa: RUF009

    def run(self, run_local: Run, *operands: jax.Array) -> list[jax.Array]:
        mode, mesh, cuts = self.devices
        sharded = Sharded(self.call, self.region, self.options, self.shape, run_local)
        if mode is Mode.EXPLICIT:
            return explicit.run_on_shards(sharded, mesh, cuts, *operands)
        if mode is Mode.AUTOMATIC and run_local is run_on_cuda:
            return automatic.run_on_shards(sharded, *operands)
        call, region, pieces = self.call, self.region, self.pieces
        may_take_pieces = pieces and run_local is run_on_cuda
        if call and may_take_pieces and (plan := plan_in_pieces(call, region, pieces)):
            return run_in_call(plan, region, *operands)
        return pieces.cut(run_local(call, region, self.options, *pieces.joined(operands)))


def packed(region: Region, shape: Shape, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The small operands lose their axes of size 1, and get a value for every channel."""
    arrays = [*operands]
    for i, sizes in enumerate(region.operand_axes(shape)):
        if region.operands[i].name in SMALL and arrays[i].shape != sizes:
            arrays[i] = jnp.broadcast_to(arrays[i].reshape(*sizes[:-1], -1), sizes)
    return arrays


def _lower(run_local: Run, ctx: Any, *operands: Any, fused: Fused) -> Any:
    def run(*arrays: jax.Array) -> list[jax.Array]:
        count = 2 if fused.call else 0
        more = packed(fused.region, fused.shape, arrays[count:]) if fused.region else arrays[count:]
        results = fused.run(run_local, *arrays[:count], *more)
        return [a.reshape(aval.shape) for a, aval in zip(results, ctx.avals_out, strict=True)]

    if fused.devices.mode is Mode.AUTOMATIC and run_local is run_on_cuda:
        ctx = with_numbered_devices(ctx)
    with x64_for(*ctx.avals_in, *ctx.avals_out):
        return mlir.lower_fun(run)(ctx, *operands)


mlir.register_lowering(FUSED, partial(_lower, run_in_xla))
mlir.register_lowering(FUSED, partial(_lower, run_on_cuda), platform="cuda")
