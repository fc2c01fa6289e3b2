"""Everything that we use of JAX's private API, so that a JAX upgrade breaks one file at most."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial, update_wrapper
from typing import Any

import jax
import numpy as np
from jax._src import checkify, config
from jax._src.core import auto_insert_reshard as align_varying_axes
from jax._src.core import trace_ctx
from jax._src.dispatch import apply_primitive
from jax._src.interpreters import mlir
from jax._src.lax.lax import canonicalize_precision
from jax._src.lib import xla_client
from jax._src.sharding_impls import GSPMDSharding, ShardingContext, UnspecifiedValue
from jax._src.source_info_util import Scope, Transform
from jax._src.xla_metadata_lib import current_xla_metadata, update_metadata
from jax.experimental.jet import _bilinear_taylor_rule as bilinear_taylor_rule
from jax.extend.core import Jaxpr

__all__ = [
    "align_varying_axes",
    "apply_primitive",
    "bilinear_taylor_rule",
    "canonicalize_precision",
    "current_xla_metadata",
]

_CALLS = ("closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call")


def wrap_jaxpr_lowering(wrapper: Callable[..., Any]) -> None:
    """Has JAX lower every jaxpr through `wrapper`, which gets JAX's own function first."""
    plainly = getattr(mlir, "jaxpr_subcomp", None)
    if plainly is None or "jaxpr_subcomp" not in mlir.lower_jaxpr_to_fun.__code__.co_names:
        raise ImportError(
            f"jax_cudnn_conv cannot follow the lowering of JAX {jax.__version__}, which no longer "
            f"goes through `jaxpr_subcomp`. Upgrade jax_cudnn_conv, or install an older JAX."
        )
    mlir.jaxpr_subcomp = update_wrapper(partial(wrapper, plainly), plainly)


def set_process_metadata(metadata: dict[str, Any]) -> None:
    """Sets it for every thread that is in no `set_xla_metadata` block. Such a block does not
    inherit it."""
    config.xla_metadata_context_manager.set_global(update_metadata(None, metadata))


def check_for_nans(primitive: Any) -> None:
    checkify.error_checks[primitive] = partial(checkify.nan_error_check, primitive)


def is_of_current_trace(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and value._trace is trace_ctx.trace


def opened(jaxpr: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """A jaxpr, closed or not, and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


@lru_cache(64)
def _compute_type(context: Any) -> Any:
    with context.manager:
        return config.compute_on_context_manager.value


def has_own_context(equation: Any) -> bool:
    """Whether it is meant for another device, or has metadata that is not ours."""
    metadata = equation.ctx.xla_metadata or ()
    is_foreign = any(not key.startswith("jax_cudnn_conv") for key in metadata)
    return is_foreign or bool(_compute_type(equation.ctx))


def body_of_plain_call(equation: Any) -> Any:
    """Its jaxpr if, once nothing will differentiate it, the equation means no more than that."""
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        is_plain = all(isinstance(sharding, UnspecifiedValue) for sharding in shardings) and not (
            any((*params["in_layouts"], *params["out_layouts"])) or params["compiler_options_kvs"]
        )
    elif name == "remat2":
        is_plain = not (params["differentiated"] and np.any(params["prevent_cse"]))
    else:
        is_plain = name in _CALLS
    if not is_plain or has_own_context(equation):
        return None
    return params["call_jaxpr" if "call_jaxpr" in params else "jaxpr"]


def scopes_of(equation: Any) -> list[str]:
    """The names that `jax.named_scope` gave it, without those of transformations."""
    return [part.name for part in equation.source_info.name_stack.stack if isinstance(part, Scope)]


def is_backward(equation: Any) -> bool:
    stack = equation.source_info.name_stack.stack
    return any(isinstance(part, Transform) and part.name == "transpose" for part in stack)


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
