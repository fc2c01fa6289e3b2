"""Automatic mesh axes, where XLA's partitioner tells us while it compiles how arrays are split.

It speaks of numbered devices, not of a mesh, and so does this module. Asking JAX for the mesh would
forbid abstract meshes, and several meshes in one program, wherever a convolution appears.
"""

import dataclasses
import hashlib
import math
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning

from .._runtime.jax_private import sharding_from_tiles, tiles_of
from .._version import __version__
from .operation import Cuts, Operation

# Here a cut is a tuple that holds, for each device, the number of its shard.


def _cuts_of(array: Any) -> list[Cuts]:
    tiles = tiles_of(array.sharding, array.ndim)
    places = np.unravel_index(np.argsort(tiles, None), tiles.shape)
    return [(tuple(place.tolist()),) if place.any() else () for place in places[: array.ndim]]


def _shard_numbers(cuts: Any, devices: int) -> np.ndarray:
    numbers = np.zeros(devices, int)
    for cut in cuts:
        numbers = numbers * (max(cut) + 1) + cut
    return numbers


def _parts(cuts: Any, devices: int) -> int | None:
    count = math.prod(max(cut) + 1 for cut in cuts)
    holders = np.bincount(_shard_numbers(cuts, devices))
    return count if len(holders) == count and np.ptp(holders) == 0 else None


def _arrange(axes: Sequence[Cuts], devices: int) -> np.ndarray:
    """The devices by their shard along each axis. Those that hold the same lie along one more."""
    numbers = _shard_numbers([cut for cuts in axes for cut in cuts], devices)
    return np.argsort(numbers, stable=True).reshape(*(_parts(c, devices) or 1 for c in axes), -1)


def _sharding(array: Any, axes: Sequence[Cuts], devices: int) -> Any:
    # The same shards with their replicas in another order would make XLA move the data.
    if _cuts_of(array) == list(axes):
        return array.sharding
    return sharding_from_tiles(array.sharding, _arrange(axes, devices))


@dataclasses.dataclass(frozen=True)
class _InReplicaGroups:
    used: Cuts  # All that divide the work.
    mesh: Any

    def _groups(self, cuts: Cuts) -> list[list[int]]:
        """Devices that differ in these cuts alone. Replicas form groups of their own."""
        others = tuple(cut for cut in self.used if cut not in cuts)
        arranged = _arrange([cuts, others], self.mesh.size)
        return arranged.reshape(len(arranged), -1).T.tolist()

    def sum(self, array: jax.Array, cuts: Cuts) -> jax.Array:
        return jax.lax.psum(array, self.mesh.axis_names, axis_index_groups=self._groups(cuts))

    def shift(self, array: jax.Array, cut: Hashable, step: int) -> jax.Array:
        pairs = [pair for group in self._groups((cut,)) for pair in pairwise(group[::step])]
        return jax.lax.ppermute(array, self.mesh.axis_names, pairs)


def _partition(
    operation: Operation, mesh: Any, arguments: Sequence[Any], results: Sequence[Any]
) -> tuple[Any, ...]:
    (digest, *operands), devices = arguments, mesh.size
    given = [_cuts_of(operand) for operand in operands]
    division = operation.divide(given, [*map(_cuts_of, results)], partial(_parts, devices=devices))
    placements = (*division.operands, *division.results)
    used = tuple(dict.fromkeys(cut for axes in placements for cuts in axes for cut in cuts))

    def local(_: jax.Array, *shards: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(division.run(_InReplicaGroups(used, mesh), *shards))

    place = partial(_sharding, devices=devices)
    shardings = (place(digest, [()]), *map(place, operands, division.operands))
    return mesh, local, tuple(map(place, results, division.results)), shardings


def run_on_shards(operation: Operation, *operands: jax.Array) -> list[jax.Array]:
    @custom_partitioning
    def whole(_: jax.Array, *operands: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(operation.run_whole(*operands))

    inputs, results, sizes = operation.factors()
    rule = f"digest, {', '.join(map(' '.join, inputs))} -> {', '.join(map(' '.join, results))}"
    # Shardy refuses the size of a factor that it can read off an axis.
    bare = {name for names in (*inputs, *results) for name in names}
    sizes = {name: size for name, size in sizes.items() if name not in bare}
    whole.def_partition(
        partial(_partition, operation), decode_shardings=False, sharding_rule=rule, **sizes
    )
    # The program shows only the address of the callback, which the key of JAX's compilation cache
    # can be told to leave out. Without this operand, two paddings would then share a program.
    text = f"{__version__} {operation.identity()}"
    return list(whole(np.frombuffer(hashlib.sha256(text.encode()).digest(), "<u4"), *operands))
