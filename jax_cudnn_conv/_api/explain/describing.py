"""From a node to its record: the plan that the lowering runs, and what the tuner found."""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ..._conv import cost
from ..._conv.attributes import TARGET, attributes
from ..._conv.plan import NativePlan, Plan, make_plan
from ..._conv.problem import Axis, count_links
from ..._conv.split import choose_split
from ..._passes.notes import OWN_CONTEXT, Joined, Left
from ..._region.primitive import FUSED, Fused
from ..._region.region import Region
from ..._region.select import plan_in_call, plan_in_pieces, run_in_call
from ..._runtime.jax_private import has_own_context
from ..._runtime.library import is_cuda, native
from ..._runtime.marks import Mark, mark_of, unmarked
from ..._runtime.x64 import x64_for
from ..._sharding import explicit
from ..._sharding.mode import Mode
from .records import Candidate, Convolution, CudaPlan, Refusal
from .sites import Site


def _why_unmarked(equation: Any) -> str:
    if mark_of(equation) is Mark.DISABLED:
        return "it is under disabled()"
    # A `set_xla_metadata` block hides the mark of `install`, and stays with XLA under any mark.
    return OWN_CONTEXT if has_own_context(equation) else "the function calls lax directly"


def _is_symbolic(*avals: Any) -> bool:
    return any(jax.export.is_symbolic_dim(size) for aval in avals for size in aval.shape)


def _lax_flops(equation: Any) -> int:
    params, (lhs, rhs, out) = (
        equation.params,
        (v.aval for v in (*equation.invars, *equation.outvars)),
    )
    if _is_symbolic(lhs, rhs):
        return 0
    specs = zip((lhs, rhs, out), params["dimension_numbers"], strict=True)
    x, w, y = ([aval.shape[axis] for axis in spec] for aval, spec in specs)
    lows = [low for low, _ in params["padding"]]
    axes = map(Axis, x[2:], w[2:], y[2:], params["window_strides"], params["rhs_dilation"], lows)
    return 2 * y[0] * y[1] * w[1] * math.prod(map(count_links, axes, params["lhs_dilation"]))


def _why_no_kernel(plan: NativePlan) -> str:
    problem, dtype, engines = plan.rewrite.inner, plan.operand_dtype, plan.engines
    if engines.engine == "cudnn" or "/eng" in engines.engine:
        return "the option engine asks for that"
    if engines.estimates(plan.call.pass_, problem, dtype, plan.result_dtype).kernels:
        return ""
    if dtype.name == "float64":
        return "our kernels take no float64"
    if dtype.name == "float32" and not problem.uses_tensor_cores(dtype):
        return "its precision rules out tensor cores"
    if engines.target.capability != 90:
        return "our dense kernels need an H100 or H200"
    return "no kernel of ours promises to beat it"


def _record_of(plan: Plan, fusion_reason: str = "") -> CudaPlan:
    if not isinstance(plan, NativePlan):
        return CudaPlan("native" if plan.route == "shards" else plan.route, plan.reason)
    return CudaPlan(
        route=plan.route,
        rewrite=str(plan.rewrite),
        rewrite_reason=plan.rewrite_reason,
        dtypes=(plan.operand_dtype.name, plan.result_dtype.name),
        dtype_reason=plan.dtype_reason,
        takes_epilogue=bool(plan.region),
        fusion_reason=fusion_reason,
        workspace_bytes=plan.workspace.total,
        workspace_reason=plan.workspace.reason,
        kernel_reason=_why_no_kernel(plan),
    )


def _run_once(plan: NativePlan, region: Region | None, device: Any) -> None:
    call, shape = plan.call, plan.call.problem.shape
    types = [(shape(role), call.operand_dtype) for role in call.pass_.operands]
    if region:
        types += region.epilogue_types(shape(call.pass_.result))
    for place, first in plan.pieces.operands:
        (*others, channels), dtype = types[place]
        types[place] = ((*others, first), dtype)
        types.append(((*others, channels - first), dtype))
    run = jax.jit(partial(run_in_call, plan, region))
    with (
        jax.set_mesh(None),
        jax.default_device(device),
        x64_for(call, jax.ShapeDtypeStruct((), call.operand_dtype)),
        unmarked(),
    ):
        jax.block_until_ready(run(*(jnp.zeros(*type_) for type_ in types)))


def _tuned(plan: NativePlan, region: Region | None, device: Any, may_tune: bool) -> dict[str, Any]:
    """The fields that the handler knows."""
    look_up = partial(native().plan_report, TARGET, device.local_hardware_id, attributes(plan))
    if (report := look_up()) is None:
        if not may_tune:
            return {}
        _run_once(plan, region if plan.region else None, device)
        report = look_up()
    left_out = tuple(Refusal(*refusal) for refusal in report["refusals"])
    return {
        "engine": report["engine"],
        "workspace_bytes": plan.workspace.total,
        "candidates": tuple(Candidate(*trial) for trial in report["trials"]),
        "left_out": left_out,
        "refusals": tuple(": ".join(filter(None, (r.engine, r.reason))) for r in left_out),
        "launches": report["launches"],
        "stored": report["stored"],
        "rewrite": str(plan.rewrite),
        "fused": bool(plan.region) and report["fused"],
    }


def _time(plan: NativePlan, candidates: tuple[Candidate, ...]) -> tuple[float, bool]:
    """The microseconds, and whether any are estimated. The tuner does not time XLA's copies."""
    rewrite, dtype = plan.rewrite, plan.operand_dtype
    if not candidates:
        return cost.of_handler(plan.call.pass_, rewrite, dtype, plan.engines), True
    copies = cost.copies(rewrite, dtype)
    return candidates[0].microseconds + copies, copies > 0


def plans_of(fused: Fused) -> tuple[Plan, str]:
    """The plan for one device, and why the region is not in the call, if it is not."""
    (mode, mesh, cuts), call, region = fused.devices, fused.call, fused.region
    assert call is not None
    if mode is Mode.EXPLICIT:
        given = dict(zip(call.pass_.operands, cuts, strict=True))
        split = choose_split(call.pass_, call.problem, given, explicit.parts_of(mesh))
        call = dataclasses.replace(call, problem=split.local)
        if not split.has_whole_result:
            return make_plan(call), "the devices' sums are yet to be added up" if region else ""
    if fused.pieces and (in_pieces := plan_in_pieces(call, region, fused.pieces)):
        return in_pieces, ""
    plan = make_plan(call, mode)
    joined = plan_in_call(plan, region) if region else plan
    return (plan, joined) if isinstance(joined, str) else (joined, "")


def describe(site: Site, device: Any, may_tune: bool) -> Convolution | None:
    node, on_gpu = site.node, is_cuda(device)
    fused, is_left = node.params["fused"] if node.op is FUSED else None, isinstance(node.note, Left)
    call = node.note.plan.call if is_left else fused and fused.call
    if not call and node.op is not jax.lax.conv_general_dilated_p:
        return None
    a, b, *_ = node.inputs
    known: dict[str, Any] = {"dtype": a.dtype.name, "name": site.name, "source": site.source}
    known |= {"repeats": site.repeats, "on_gpu": on_gpu, "bytes": site.bytes}
    if not call:
        reason = _why_unmarked(site.equations[-1])
        return Convolution(
            pass_="lax", shapes=f"lhs{a.shape} rhs{b.shape}", route="xla", reason=reason,
            on_cuda=CudaPlan("xla", reason), flops=_lax_flops(site.equations[-1]), **known,
        )  # fmt: skip

    known |= (Joined() if is_left else node.note)._asdict() | {
        "pass_": str(call.pass_),
        "shapes": str(call.problem),
        "flops": 0 if _is_symbolic(a, b) else call.problem.flops,
        "route": "xla",
        "reason": f"the device is {device.device_kind}, not an NVIDIA GPU",
    }
    try:
        plan, fusion_reason = plans_of(fused) if fused else (node.note.plan, "")
    except (RuntimeError, ValueError) as error:
        if on_gpu:
            raise
        return Convolution(on_cuda=CudaPlan("error", str(error)), **known)
    if fused and fused.devices.mode is Mode.EXPLICIT:
        known["shard"] = str(plan.call.problem)
    record = _record_of(plan, fusion_reason)
    if on_gpu:
        known |= {"route": record.route, "reason": record.reason}
    if isinstance(plan, NativePlan):
        known |= _tuned(plan, fused and fused.region, device, may_tune) if on_gpu else {}
        known["microseconds"], known["estimated"] = _time(plan, known.get("candidates", ()))
    return Convolution(on_cuda=record, **known)
