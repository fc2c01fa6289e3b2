"""A reduction on several devices: each sums its own shard, and only small arrays are exchanged."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from .._conv.problem import Shape
from .._runtime.custom_call import cache_token
from .._runtime.options import Options
from .._sharding.operation import Collectives, Cuts, Parts, Placement
from .reduction import Reduction, merged_moments


@dataclasses.dataclass(frozen=True)
class ShardedReduction:
    """An `Operation` of `_sharding`, from the values and the known operands to the sums."""

    reduction: Reduction
    options: Options
    shape: Shape
    run_local: Callable[..., jax.Array]  # Takes the first two fields, and then the operands.

    def by_operand(self, axes: Sequence, stacked: object) -> list:  # type: ignore[type-arg]
        return [axes, axes, self.reduction.small(axes, stacked), axes][: 1 + self.reduction.known]

    def divide(
        self, operands: Sequence[Placement], result: Placement | None, parts: Parts
    ) -> "_Division":
        """As x lies, where that divides evenly."""
        chosen: list[Cuts] = []
        for size, cuts in zip(self.shape, operands[bool(self.reduction.known)], strict=True):
            fits = parts((*sum(chosen, ()), *cuts)) and size % (parts(cuts) or 1) == 0
            chosen.append(cuts if fits else ())
        summed = sum(chosen[self.reduction.rows : -1], ())
        return _Division(self, chosen, summed, parts(summed) or 1)

    def factors(self) -> tuple[list[Sequence[str]], list[str], dict[str, int]]:
        axes = [f"axis{i}" for i in range(len(self.shape))]
        return self.by_operand(axes, "given"), list(self.reduction.small(axes, "sums")), {}

    def run_whole(self, *operands: jax.Array) -> jax.Array:
        return (
            self.reduction.sums(*operands)
            if self.reduction.known
            else self.reduction.moments(*operands)
        )

    def identity(self) -> str:
        return repr((self.reduction, self.options.for_program, cache_token(self.options)))


@dataclasses.dataclass(frozen=True)
class _Division:
    whole: ShardedReduction
    cuts: Placement
    summed: Cuts
    count: int  # Of the devices that share a sum.

    @property
    def operands(self) -> Sequence[Placement]:
        return self.whole.by_operand(self.cuts, ())

    @property
    def result(self) -> Placement:
        return self.whole.reduction.small(self.cuts, ())

    def run(self, devices: Collectives, *shards: jax.Array) -> jax.Array:
        sums = self.whole.run_local(self.whole.reduction, self.whole.options, *shards)
        if not self.summed:
            return sums
        if self.whole.reduction.known:
            return devices.sum(sums, self.summed)
        parts = jnp.unstack(sums, axis=-2)
        return jnp.stack(
            merged_moments(parts, lambda a: devices.sum(a, self.summed) / self.count), -2
        )
