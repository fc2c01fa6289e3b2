"""A pass, a region or both on several devices. Each runs its shard, and sums are then added."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._conv.call import Call
from .._conv.problem import Pass, Shape
from .._conv.split import Split, choose_split, factors_of
from .._runtime.custom_call import cache_token
from .._runtime.options import Options
from .._sharding.operation import Collectives, Cuts, Parts, Placement
from .region import Region
from .select import run_in_xla

Run = Callable[..., list[jax.Array]]  # `run_on_cuda` or `run_in_xla`.


def _add_borders(split: Split, devices: Collectives, x: jax.Array) -> jax.Array:
    """One axis after another, so that the corners come along."""
    for i, (before, after) in split.borders.items():
        (cut,), size, pieces = split.cuts[i], x.shape[i + 1], [x]
        if before:
            last = lax.slice_in_dim(x, size - before, size, axis=i + 1)
            pieces.insert(0, devices.shift(last, cut, +1))
        if after:
            pieces.append(devices.shift(lax.slice_in_dim(x, 0, after, axis=i + 1), cut, -1))
        x = lax.concatenate(pieces, i + 1)
    return x


def _merged_moments(
    average: Callable[[jax.Array], jax.Array], parts: Sequence[jax.Array]
) -> list[jax.Array]:
    """The moments of a whole, from those of its equal parts."""
    own_mean, variance, remainder = parts
    mean = average(own_mean)
    distance = own_mean - mean + remainder
    remainder = average(distance)
    spread = average(variance + jnp.square(distance)) - jnp.square(remainder)
    return [mean, jnp.maximum(spread, 0), remainder]


@dataclasses.dataclass(frozen=True)
class Sharded:
    """An `Operation` of `_sharding`. `run_local` must depend on nothing but its arguments."""

    call: Call | None
    region: Region | None
    options: Options
    shape: Shape  # Of the result of the pass, or of the region's whole tensors.
    run_local: Run

    def by_operand(self, of_pass: Sequence[Any], whole: Sequence[Any]) -> list[Any]:
        return [*of_pass, *(self.region.operand_axes(whole) if self.region else ())]

    def by_result(self, whole: Sequence[Any]) -> list[Any]:
        return self.region.result_axes(whole) if self.region else [whole]

    def divide(
        self, operands: Sequence[Placement], results: Sequence[Placement], parts: Parts
    ) -> "_Division":
        if self.call:
            pass_ = self.call.pass_
            given = dict(zip(pass_.operands, operands, strict=False))
            given |= dict(zip([pass_.result], results, strict=False))
            split = choose_split(pass_, self.call.problem, given, parts)
            return _Division(self, split.along(pass_.result), split, parts)
        # As the first whole operand lies that is cut at all, where that divides evenly.
        whole = [cuts for cuts in operands if len(cuts) == len(self.shape)]
        chosen: list[Cuts] = []
        for size, cuts in zip(self.shape, max(whole, key=any), strict=True):
            fits = parts((*sum(chosen, ()), *cuts)) and size % (parts(cuts) or 1) == 0
            chosen.append(cuts if fits and self._may_cut(len(chosen)) else ())
        return _Division(self, chosen, None, parts)

    def _may_cut(self, axis: int) -> bool:
        """A cell must lie on one device."""
        if axis == 0 or not (self.region and self.region.goes_by_cells):
            return True
        return axis < len(self.shape) - 1 and not self.region.geometry

    def factors(self) -> tuple[list[Sequence[str]], list[Sequence[str]], dict[str, int]]:
        of_pass, whole, sizes = (
            factors_of(self.call.pass_, self.call.problem)
            if self.call
            else ([], [f"axis{i}" for i in range(len(self.shape))], {})
        )
        return self.by_operand(of_pass, whole), self.by_result(whole), sizes

    def run_whole(self, *operands: jax.Array) -> list[jax.Array]:
        return run_in_xla(self.call, self.region, self.options, *operands)

    def identity(self) -> str:
        call = self.call and dataclasses.replace(self.call, options=self.options.for_program)
        return repr((call, self.region, self.options.for_program, cache_token(self.options)))


@dataclasses.dataclass(frozen=True)
class _Division:
    whole: Sharded
    cuts: Placement  # Of a whole tensor of the region's.
    split: Split | None
    parts: Parts

    @property
    def operands(self) -> Sequence[Placement]:
        of_pass = map(self.split.along, self.split.pass_.operands) if self.split else ()
        return self.whole.by_operand([*of_pass], self.cuts)

    @property
    def results(self) -> Sequence[Placement]:
        return self.whole.by_result(self.cuts)

    def run(self, devices: Collectives, *shards: jax.Array) -> list[jax.Array]:
        results, region = self._run_locally(devices, *shards), self.whole.region
        if not region or not (summed := sum(self.cuts[region.by_example : -1], ())):
            return results

        def average(array: jax.Array) -> jax.Array:
            return devices.sum(array, summed) / (self.parts(summed) or 1)

        merged = results[: len(region.stores)]
        for total in region.sums:
            own = results[len(merged) :]
            merged += (
                _merged_moments(average, own[:3])
                if total.takes_moments
                else [devices.sum(own[0], summed)]
            )
        return merged

    def _run_locally(self, devices: Collectives, *shards: jax.Array) -> list[jax.Array]:
        whole, split = self.whole, self.split
        if not (whole.call and split):
            return whole.run_local(None, whole.region, whole.options, *shards)
        (a, b, *more), local = shards, dataclasses.replace(whole.call, problem=split.local)
        add_borders = partial(_add_borders, split, devices)
        if split.pass_ is not Pass.DGRAD:
            a = add_borders(a)
        if split.has_whole_result:
            return whole.run_local(local, whole.region, whole.options, a, b, *more)
        (result,) = whole.run_local(local, None, whole.options, a, b)
        if split.pass_ is Pass.DGRAD:
            own = jax.typeof(result).update(shape=split.shard.shape("x"))
            (result,) = jax.linear_transpose(add_borders, own)(result)
        if split.summed:
            result = devices.sum(result, split.summed)
        if not whole.region:
            return [result]
        return whole.run_local(None, whole.region.without_pass(), whole.options, result, *more)
