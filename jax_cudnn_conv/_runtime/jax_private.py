"""Everything that we use of JAX's private API, so that a JAX upgrade breaks one file at most."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax._src import checkify
from jax._src.ad_util import add_any_p
from jax._src.config import compute_on_context_manager
from jax._src.core import auto_insert_reshard as align_varying_axes
from jax._src.core import trace_ctx
from jax._src.dispatch import apply_primitive
from jax._src.interpreters.partial_eval import DynamicJaxprTrace, DynamicJaxprTracer, dce_jaxpr
from jax._src.lax.lax import canonicalize_precision
from jax._src.lib import xla_client
from jax._src.sharding_impls import GSPMDSharding, ShardingContext, UnspecifiedValue
from jax._src.source_info_util import Scope, Transform, user_context
from jax.experimental.jet import _bilinear_taylor_rule as bilinear_taylor_rule

from .marks import marking, marks_of

__all__ = [
    "COMPILER_OPTIONS",
    "add_any_p",
    "align_varying_axes",
    "apply_primitive",
    "as_if_traced_with",
    "bilinear_taylor_rule",
    "canonicalize_precision",
    "check_for_nans",
    "dce_jaxpr",
    "equation_of",
    "is_backward",
    "is_of_current_trace",
    "is_plain_call",
    "mark_compiler_options",
    "producer_of",
    "scopes_of",
    "sharding_from_tiles",
    "tiles_of",
    "with_numbered_devices",
]

COMPILER_OPTIONS = "compiler_options_kvs"  # A parameter of `jit`.


def check_for_nans(primitive: Any) -> None:
    checkify.error_checks[primitive] = partial(checkify.nan_error_check, primitive)


def is_of_current_trace(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and value._trace is trace_ctx.trace


def is_plain_call(jit: Any) -> bool:
    """Whether the equation means no more than its body does."""
    params = jit.params
    with jit.ctx.manager:  # Where the context keeps this differs between JAX releases.
        compute_type = compute_on_context_manager.value
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return all(isinstance(sharding, UnspecifiedValue) for sharding in shardings) and not (
        any((*params["in_layouts"], *params["out_layouts"], *params["donated_invars"]))
        or params[COMPILER_OPTIONS]
        or marks_of(jit, COMPILER_OPTIONS)
        or jit.effects
        or compute_type
        or jit.ctx.xla_metadata
    )


def scopes_of(equation: Any) -> list[str]:
    """The names that `jax.named_scope` gave it, without those of transformations."""
    return [part.name for part in equation.source_info.name_stack.stack if isinstance(part, Scope)]


def is_backward(equation: Any) -> bool:
    stack = equation.source_info.name_stack.stack
    return any(isinstance(part, Transform) and part.name == "transpose" for part in stack)


def producer_of(value: Any) -> tuple[Any, list[Any]]:
    """The primitive that made a value of the jaxpr being traced, and its operands; or None."""
    equation = value.parent if isinstance(value, DynamicJaxprTracer) else None
    return (equation.primitive, equation.in_tracers) if equation else (None, [])


def equation_of(value: Any) -> Any:
    """The equation that made a value of the current trace, with tracers as `invars`; or None."""
    return (
        value.parent
        if isinstance(value, DynamicJaxprTracer) and is_of_current_trace(value)
        else None
    )


def as_if_traced_with(equation: Any) -> Any:
    """With its source line and its name."""
    return user_context(equation.source_info.traceback, name_stack=equation.source_info.name_stack)


class _MarkingTrace(DynamicJaxprTrace):
    __slots__ = ()

    def process_primitive(self, primitive: Any, tracers: Any, params: Any, /) -> Any:
        if not params.get(COMPILER_OPTIONS):
            return super().process_primitive(primitive, tracers, params)
        with marking(COMPILER_OPTIONS, params[COMPILER_OPTIONS]):
            return super().process_primitive(primitive, tracers, params | {COMPILER_OPTIONS: ()})


def mark_compiler_options() -> None:
    """Lets the current trace, which must be our own `make_jaxpr`, take a `jit` that has some.

    JAX refuses that, since it takes the jaxpr for a part of a larger program. Ours is run instead.
    """
    trace_ctx.trace.__class__ = _MarkingTrace


class _Callbacks(list[Any]):
    """Only the partitioner calls them, so a compiled program is whole without them."""

    def __reduce__(self) -> Any:
        return list, ()


def with_numbered_devices(ctx: Any) -> Any:
    """A lowering context in which `custom_partitioning` works, with all devices along one axis.

    It insists on a list of devices, but only counts them. So any one of them can fill the list.
    It also leaves callbacks with the executable, which must not keep that from being serialised.
    """
    count = ctx.module_context.axis_context.num_devices
    mesh = jax.sharding.AbstractMesh((count,), ("devices",))
    context = ShardingContext(count, (jax.local_devices()[0],) * count, mesh)
    ctx.module_context.add_keepalive(callbacks := _Callbacks())
    module = ctx.module_context.replace(axis_context=context, keepalives=callbacks)
    return ctx.replace(module_context=module)


def tiles_of(sharding: Any, ndim: int) -> np.ndarray:
    """The devices' numbers by their shard along each axis, and perhaps one more for replicas."""
    hlo = sharding._to_xla_hlo_sharding(ndim)
    if not hlo.is_tiled():
        return np.arange(sharding.num_devices).reshape(*[1] * ndim, -1)
    return np.reshape(hlo.tile_assignment_devices(), hlo.tile_assignment_dimensions())


def sharding_from_tiles(like: Any, tiles: np.ndarray) -> Any:
    """The inverse of `tiles_of`, with the axis for replicas, on the devices of `like`."""
    hlo = xla_client.HloSharding.subgroup_with_device_ordering(
        np.ascontiguousarray(tiles, np.int64), [xla_client.OpSharding.Type.REPLICATED]
    )
    return GSPMDSharding(like._device_assignment, hlo)
