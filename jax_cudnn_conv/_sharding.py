"""What the primitives need to know about meshes."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from ._problem import Pass, Shape


def _shard_count(mesh: Any, axes: Any) -> int:
    names = axes if isinstance(axes, tuple) else () if axes is None else (axes,)
    return math.prod(mesh.shape[name] for name in names)


def result_sharding(pass_: Pass, a: Any, b: Any, shape: Shape) -> NamedSharding:
    """Under explicit axes, activations stay split as they came in; kernels come out replicated."""
    mesh = b.sharding.mesh if a.sharding.mesh.empty else a.sharding.mesh
    if pass_ is Pass.WGRAD:
        return NamedSharding(mesh, PartitionSpec())
    spec = (a if pass_ is Pass.FPROP else b).sharding.spec.partitions
    kept = [
        axes if axes is not None and size % _shard_count(mesh, axes) == 0 else None
        for axes, size in zip(spec, shape[:-1], strict=False)
    ]
    return NamedSharding(mesh, PartitionSpec(*kept))


def reshard_like(array: jax.Array, aval: Any) -> jax.Array:
    if jax.typeof(array).sharding.spec == aval.sharding.spec:
        return array
    return jax.sharding.reshard(array, aval.sharding)


def with_automatic_axes(run: Callable[..., jax.Array], result: Any) -> Callable[..., jax.Array]:
    """Frees `run` from stating the explicit sharding of each of its steps."""
    mesh = result.sharding.mesh
    if not mesh.explicit_axes:
        return run

    def automatic(*operands: jax.Array) -> jax.Array:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(
                run, axes=mesh.explicit_axes, out_sharding=result.sharding
            )(*operands)

    return automatic


def splits_work(mesh: Any, manual_axes: Any) -> bool:
    """Whether a mesh has several devices along axes that `shard_map` has not taken over."""
    return any(size > 1 for name, size in mesh.shape.items() if name not in manual_axes)


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will partition this operation. It would gather a custom call's operands."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return splits_work(context.mesh, context.manual_axes)
    return getattr(context, "num_devices", 1) > 1
