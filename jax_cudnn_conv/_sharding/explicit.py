"""Explicit mesh axes, where an array's type says how it is split."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
from jax.sharding import PartitionSpec

from .operation import Cuts, Operation, Parts, Placement


def cuts_of(aval: Any) -> list[Cuts]:
    """The mesh axes along each of an array's."""
    entries = (*aval.sharding.spec.partitions, *[None] * aval.ndim)[: aval.ndim]
    return [e if isinstance(e, tuple) else () if e is None else (e,) for e in entries]


def spec_of(cuts: Placement) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in cuts))


def mesh_of(*avals: Any) -> Any:
    meshes = [aval.sharding.mesh for aval in avals]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def parts_of(mesh: Any) -> Parts:
    def parts(names: Cuts) -> int | None:
        return (
            math.prod(mesh.shape[name] for name in names) if len({*names}) == len(names) else None
        )

    return parts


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


class _AlongMeshAxes:
    def sum(self, array: jax.Array, cuts: Cuts) -> jax.Array:
        return jax.lax.psum(array, cuts)

    def shift(self, array: jax.Array, cut: Hashable, step: int) -> jax.Array:
        places = range(jax.lax.axis_size(cut))
        return jax.lax.ppermute(array, cut, [(i, i + step) for i in places if i + step in places])


def run_on_shards(
    operation: Operation, mesh: Any, given: Sequence[Placement], *operands: jax.Array
) -> list[jax.Array]:
    """`given` has the cuts of the operands that decide."""
    division = operation.divide(given, (), parts_of(mesh))
    specs = tuple(map(spec_of, division.operands))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            partial(division.run, _AlongMeshAxes()),
            in_specs=specs,
            out_specs=list(map(spec_of, division.results)),
            axis_names={*mesh.axis_names} - {*mesh.manual_axes},
            check_vma=False,
        )(*map(jax.sharding.reshard, operands, specs))
