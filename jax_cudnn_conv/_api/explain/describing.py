"""From an equation to its record: the plan that the lowering runs, and what the tuner found."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ..._conv import cost
from ..._conv.attributes import TARGET, attributes
from ..._conv.call import Call
from ..._conv.lowering import run_plan
from ..._conv.plan import NativePlan, Plan, make_plan
from ..._conv.problem import Axis, count_links
from ..._conv.shard import local_call
from ..._conv.split import explicit_split
from ..._fusion.primitive import is_convolution, pass_of
from ..._fusion.reasons import notes_of
from ..._norm import joined
from ..._runtime.findings import Finding
from ..._runtime.library import is_cuda, native
from ..._runtime.x64 import x64_for
from ..._sharding.mode import Mode, mode_by_types
from .norms import where_summed
from .records import Candidate, Convolution, CudaPlan, Neighbour, Refusal
from .sites import Site

_DIRECT = "the function calls lax directly"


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


def _record_of(plan: Plan) -> CudaPlan:
    if not isinstance(plan, NativePlan):
        return CudaPlan("native" if plan.route == "shards" else plan.route, plan.reason)
    return CudaPlan(
        route=plan.route,
        rewrite=str(plan.rewrite),
        rewrite_reason=plan.rewrite_reason,
        dtypes=(plan.operand_dtype.name, plan.result_dtype.name),
        dtype_reason=plan.dtype_reason,
        takes_epilogue=plan.takes_epilogue,
        fusion_reason=plan.fusion_obstacle,
        workspace_bytes=plan.workspace.total,
        workspace_reason=plan.workspace.reason,
    )


def _operand_types(call: Call) -> list[jax.ShapeDtypeStruct]:
    result = call.problem.shape(call.pass_.result)
    types = [
        jax.ShapeDtypeStruct(call.problem.shape(r), call.operand_dtype) for r in call.pass_.operands
    ]
    return types + [jax.ShapeDtypeStruct(term.axes(result), term.dtype) for term in call.terms]


def _run_once(run: Callable[..., Any], types: list[Any], device: Any, call: Call) -> None:
    with jax.set_mesh(None), jax.default_device(device), x64_for(call, *types):
        jax.block_until_ready(jax.jit(run)(*map(jnp.zeros_like, types)))


def _tuned(plan: NativePlan, device: Any, run_once: Callable[[Call], None]) -> dict[str, Any]:
    """The fields that the handler knows."""
    look_up = partial(native().plan_report, TARGET, device.local_hardware_id, attributes(plan))
    if (report := look_up()) is None:
        run_once(plan.call)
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
        "fused": bool(plan.takes_epilogue or plan.reduction) and report["fused"],
    }


def _time(plan: NativePlan, candidates: tuple[Candidate, ...]) -> tuple[float, bool]:
    """The microseconds, and whether any are estimated. The tuner does not time XLA's copies."""
    rewrite, dtype = plan.rewrite, plan.operand_dtype
    if not candidates:
        return cost.of_handler(plan.call.pass_, rewrite, dtype, plan.engines), True
    copies = cost.copies(rewrite, dtype)
    return candidates[0].microseconds + copies, copies > 0


def describe(site: Site, device: Any) -> Convolution:
    equation: Any = site.equations[-1]
    (a, b, *_), params = (variable.aval for variable in equation.invars), equation.params
    known: dict[str, Any] = {"dtype": a.dtype.name, "name": site.name, "source": site.source}
    known |= {"repeats": site.repeats, "on_gpu": is_cuda(device)}
    if (pass_ := pass_of(equation.primitive, params)) is None:
        plan_of_lax = CudaPlan("xla", f"{_DIRECT}; wrap it in accelerate")
        return Convolution(
            pass_="lax", shapes=f"lhs{a.shape} rhs{b.shape}", route="xla", reason=_DIRECT,
            on_cuda=plan_of_lax, flops=_lax_flops(equation), **known,
        )  # fmt: skip

    own: dict[str, Any] = {key: value for key, value in params.items() if key != "reduction"}
    own |= {"pass_": pass_, "operand_dtype": a.dtype}
    whole = call = Call(**own)
    reasons = notes_of(equation, pass_, "left out")
    if site.could_join and reasons is None:
        reasons = [f"{site.could_join}: applied outside the call; pass it in, or use accelerate"]
    known |= {
        "pass_": str(pass_),
        "shapes": str(call.problem),
        "epilogue": str(call.epilogue or ""),
        "flops": 0 if _is_symbolic(a, b) else call.problem.flops,
        "not_joined": tuple(reasons or ()),
        "taken_in": tuple(notes_of(equation, pass_, "taken in") or ()),
    }
    if (mode := mode_by_types(a, b)) is Mode.EXPLICIT:
        call = local_call(call, explicit_split(pass_, call.problem, a, b))
        known["shard"] = str(call.problem)
    known |= {"route": "xla", "reason": f"the device is {device.device_kind}, not an NVIDIA GPU"}
    try:
        plan = make_plan(call, mode)
    except (RuntimeError, ValueError) as error:
        if is_cuda(device):
            raise
        return Convolution(on_cuda=CudaPlan("error", str(error)), **known)
    run, types = partial(run_plan, plan), _operand_types(call)
    if equation.primitive is joined.JOINED:
        avals = [atom.aval for atom in equation.invars]
        if not isinstance(fused := joined.plan_of(avals, mode, **params), str):
            plan, run = fused, partial(joined.run_on_cuda, fused, mode, **params)
            types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
            known["taken_in"] += ("a norm's sums",)
    record = _record_of(plan)
    if whole.epilogue and not call.epilogue:
        record = dataclasses.replace(
            record, fusion_reason="the devices' sums are yet to be added up"
        )
    if is_cuda(device):
        known |= {"route": record.route, "reason": record.reason}
    if isinstance(plan, NativePlan):
        known |= (
            _tuned(plan, device, partial(_run_once, run, types, device)) if is_cuda(device) else {}
        )
        known["microseconds"], known["estimated"] = _time(plan, known.get("candidates", ()))
    return Convolution(on_cuda=record, **known)


def describe_neighbours(findings: Iterable[tuple[Finding, Site]]) -> tuple[Neighbour, ...]:
    sites: dict[Finding, list[Site]] = {}
    for finding, site in findings:
        sites.setdefault(finding, []).append(site)
    found = []
    for finding, own in sites.items():
        places = dict.fromkeys(filter(None, (where_summed(site.equations[-1]) for site in own)))
        # An equation that it shares with a convolution goes by that one's name.
        first = next((s for s in own if not is_convolution(s.equations[-1].primitive)), own[0])
        how = finding.how or "; ".join(places)
        found.append(
            Neighbour(finding.kind, finding.shapes, finding.taken, how, first.name, first.source)
        )
    return tuple(found)
