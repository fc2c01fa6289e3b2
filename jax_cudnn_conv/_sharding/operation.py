"""What an operation tells us, so that it can run on several devices."""

from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

import jax

# A cut is one way to part the devices, such as a mesh axis. A tensor has some for each of its axes.
Cuts = tuple[Hashable, ...]
Placement = Sequence[Cuts]
# Counts the shards that cuts make together, or is None if they overlap.
Parts = Callable[[Cuts], int | None]


class Collectives(Protocol):
    def sum(self, array: jax.Array, cuts: Cuts) -> jax.Array:
        """Sums over the devices that differ in these cuts alone."""

    def shift(self, array: jax.Array, cut: Hashable, step: int) -> jax.Array:
        """Sends it `step` shards along the cut. A device without a sender gets zeros."""


class Division(Protocol):
    """How the work is divided, and so how the tensors must be."""

    @property
    def operands(self) -> Sequence[Placement]: ...

    @property
    def results(self) -> Sequence[Placement]: ...

    def run(self, devices: Collectives, *shards: jax.Array) -> list[jax.Array]:
        """What one device does."""


class Operation(Protocol):
    def divide(
        self, operands: Sequence[Placement], results: Sequence[Placement], parts: Parts
    ) -> Division:
        """Divides the work by how the tensors lie now, or are wanted to."""

    def factors(self) -> tuple[list[Sequence[str]], list[Sequence[str]], dict[str, int]]:
        """Which axes go together, in the notation of Shardy: each operand's, each result's, and the
        sizes of the factors that make up only a part of an axis."""

    def run_whole(self, *operands: jax.Array) -> list[jax.Array]:
        """Runs the whole operation in plain JAX."""

    def identity(self) -> str:
        """All that the programs of its divisions depend on."""
