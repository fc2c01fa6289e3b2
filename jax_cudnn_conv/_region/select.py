"""Chooses where a region runs on one device: in its pass's call, in its own, or in XLA."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._conv.attributes import attributes
from .._conv.call import Call
from .._conv.lowering import run_native, run_plan
from .._conv.pieces import Pieces
from .._conv.plan import NativePlan, Plan, make_plan
from .._conv.problem import ROLES, Shape
from .._conv.workspace import Workspace
from .._runtime import custom_call
from .._runtime.library import native
from .._runtime.options import Options
from .._runtime.target import local_target
from .pool_window import MOST_OVERLAP
from .region import DTYPES, SMALL, Geometry, Region

SEPARATE_TARGET = "jax_cudnn_conv_norm_sums"
_VERSION = 4  # ffi/region/operation.cc reads the call.
_LEAST_ELEMENTS, _LEAST_POSITIONS, _LEAST_VECTOR_BYTES = 1 << 16, 16, 8
# Of a region that goes by cells. A thread keeps its share of a cell in registers.
_MOST_POSITIONS, _MOST_REDUCED_CHANNELS, _MOST_TAPS = 1 << 29, 4096, 16


def sum_obstacle(shape: Shape, dtype: np.dtype, by_example: bool, options: Options) -> str:
    """Why XLA takes the sums over the positions of such a tensor, if it does."""
    if not options.norms:
        return "the option norms is off"
    if options.engine == "cudnn":
        return 'the option engine is "cudnn"'
    if dtype.name not in DTYPES:
        return f"our kernels take no {dtype.name}"
    if options.engine != "kernel":
        if math.prod(shape) < _LEAST_ELEMENTS or math.prod(shape[by_example:-1]) < _LEAST_POSITIONS:
            return "they are too short to gain from a kernel"
        if shape[-1] * dtype.itemsize % _LEAST_VECTOR_BYTES:
            return f"the channels are no multiple of {_LEAST_VECTOR_BYTES} bytes"
    return local_target().obstacle


def cell_obstacle(
    shape: Shape, dtype: np.dtype, geometry: Geometry | None, options: Options
) -> str:
    """Why XLA pools or pads such a tensor, if it does. Without a geometry, it is for channels."""
    if not options.fusion:
        return "the option fusion is off"
    if math.prod(shape[:-1]) > _MOST_POSITIONS:
        return "it has too many positions"
    if geometry is None:
        if shape[-1] > _MOST_REDUCED_CHANNELS:
            return f"it has over {_MOST_REDUCED_CHANNELS} channels"
    elif len(shape) > 5 or geometry.whole == geometry.other:
        return "it has over three spatial axes, or keeps its shape"
    elif not (geometry.is_idle(0) and geometry.is_idle(-1)):
        return "it is not along the spatial axes alone"
    elif math.prod(max(a.window, a.stride) for a in geometry.windows) > _MOST_TAPS:
        return f"its window has over {_MOST_TAPS} taps"
    elif math.prod(a.overlap for a in geometry.windows) > MOST_OVERLAP:
        return f"over {MOST_OVERLAP} windows share a position"
    elif not all(0 <= a.low < a.window and a.high < a.window for a in geometry.windows):
        return "its padding crops, or fills a window"
    return sum_obstacle(shape, dtype, False, options)


def plan_in_call(plan: Plan, region: Region) -> NativePlan | str:
    """The plan with the region in it, or else why there is none. The handler takes a region only if
    it can hope to save a trip through memory."""
    if not isinstance(plan, NativePlan):
        return plan.reason
    call, role = plan.call, plan.call.pass_.result
    if plan.result_dtype != call.dtype:
        return f"XLA converts the result to {call.dtype} anyway"
    if role == "x" and any(map(any, plan.cut)):
        return "XLA pads the result anyway"
    if not plan.rewrite.keeps(role):
        return "XLA rearranges the result anyway, for the rewrite"
    plan = dataclasses.replace(plan, region=tuple(region.attributes(call.problem.batch).items()))
    size, limit = plan.engines.region_workspace(attributes(plan)), call.options.workspace_limit
    if size is None:
        return "no kernel of ours runs the pass, and cuDNN has no fused engine for it"
    if size <= plan.workspace.each:
        return plan
    if limit is not None and limit < size:
        return "workspace_limit leaves no room for partial sums"
    return dataclasses.replace(plan, workspace=Workspace(1, size, "partial sums, a region's too"))


def has_fast_epilogue(call: Call) -> bool:
    """Whether a kernel races that runs the pass with any region at about the speed of memory. With
    the others, a region may cost a trip through memory that XLA's own fusion would not."""
    if not isinstance(plan := make_plan(call), NativePlan):
        return False
    estimates = plan.engines.estimates(
        call.pass_, plan.rewrite.inner, plan.operand_dtype, plan.result_dtype
    )
    return any(kernel.family == "hopper" for kernel in estimates.kernels)


def plan_in_pieces(call: Call, region: Region | None, pieces: Pieces) -> NativePlan | None:
    """Returns a plan if the handler can take the region and those pieces, and XLA copies none of
    them anyway."""
    # A limit may rule out the kernels that take pieces.
    if not call.options.fusion or call.options.workspace_limit is not None:
        return None
    plan = plan_in_call(make_plan(call), region) if region else make_plan(call)
    if not isinstance(plan, NativePlan) or any(map(any, plan.cut)):
        return None
    is_converted = (plan.operand_dtype, plan.result_dtype) != (call.operand_dtype, call.dtype)
    if is_converted or not all(map(plan.rewrite.keeps, ROLES)):
        return None
    roles = [call.pass_.operands[place] for place, _ in pieces.operands if place < 2]
    if "w" in roles or (pieces.result and call.pass_.result == "w"):
        return None
    plan = dataclasses.replace(plan, pieces=pieces)
    return plan if plan.engines.take_pieces(attributes(plan)) else None


def separate_call(region: Region, shape: Shape, options: Options) -> custom_call.Attributes | str:
    """The attributes of a call for a region without a pass, or else why XLA runs it."""
    if not (region.sums or region.goes_by_cells or region.is_slow_in_xla):
        return "it is plain pointwise work"
    by_example = region.by_example and not region.goes_by_cells
    if obstacle := sum_obstacle(shape, region.dtype, by_example, options):
        return obstacle
    own = {"version": _VERSION, "shape": shape, "dtype": region.dtype.name}
    own |= region.attributes(shape[0])
    try:
        size = native().separate_workspace(own)
    except ValueError as refusal:  # As when a tensor would be stored by windows that overlap.
        return str(refusal)
    if options.workspace_limit is not None and options.workspace_limit < size:
        return "workspace_limit leaves no room for partial sums"
    has_rivals = region.goes_by_cells or not region.sums
    return own | custom_call.policy(options, "auto", size) | ({} if has_rivals else {"autotune": 0})


def run_alone(region: Region, options: Options, *operands: jax.Array) -> list[jax.Array]:
    shape = shape_of(region, operands)
    if region.stores[:1] == (0,) and region.code[0].name == "whole":
        # That is a pass's result, which lies in memory already.
        rest = dataclasses.replace(region, stores=region.stores[1:])
        return [operands[0], *run_alone(rest, options, *operands)]
    if isinstance(call := separate_call(region, shape, options), str):
        return region.evaluate(shape, operands)
    types = region.result_types(shape)
    return custom_call.call(
        SEPARATE_TARGET, call, operands, types, call["workspace_bytes"], region.aliases(0)
    )


def shape_of(region: Region, operands: Sequence[Any]) -> Shape:
    pairs = zip(region.operands, operands, strict=True)
    shape: Shape = next(array.shape for operand, array in pairs if operand.name not in SMALL)
    return (shape[0], *region.geometry.whole[1:]) if region.geometry else shape


def run_on_cuda(
    call: Call | None, region: Region | None, options: Options, *operands: jax.Array
) -> list[jax.Array]:
    """The operands are the pass's two, and then the region's."""
    if call is None:
        assert region is not None
        return run_alone(region, options, *operands)
    plan, (a, b, *more) = make_plan(call), operands
    if region is None:
        return [run_plan(plan, a, b)]
    if isinstance(fused := plan_in_call(plan, region), str):
        return run_alone(region.without_pass(), options, run_plan(plan, a, b), *more)
    return run_in_call(fused, region, *operands)


def run_in_call(plan: NativePlan, region: Region | None, *operands: jax.Array) -> list[jax.Array]:
    a, b, *more = operands
    if region is None:
        return run_native(plan, a, b, more)
    further = region.result_types(plan.call.problem.shape(plan.call.pass_.result))[1:]
    return run_native(plan, a, b, more, further, region.aliases(2))


def run_in_xla(
    call: Call | None, region: Region | None, _: Options, *operands: jax.Array
) -> list[jax.Array]:
    if call is not None:
        operands = (call.run_in_xla(*operands[:2]), *operands[2:])
        region = region and region.without_pass()
    return region.evaluate(shape_of(region, operands), operands) if region else list(operands)
