"""Which sizes of a problem are divided among the devices, given how its tensors are."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import NamedSharding

from .._sharding import explicit
from .._sharding.operation import Cuts, Parts, Placement
from .problem import Axis, Pass, Problem, Role

Field = str | int | None  # A field of `Problem`, a spatial axis by its number, or nothing.


def fields(problem: Problem, role: Role) -> list[Field]:
    """For each axis of a tensor, what cutting it would divide."""
    inputs, outputs = ("groups",) * 2 if problem.groups != 1 else ("in_channels", "out_channels")
    if role == "w":
        return [*[None] * problem.rank, None if problem.groups != 1 else inputs, outputs]
    return ["batch", *range(problem.rank), inputs if role == "x" else outputs]


@dataclasses.dataclass(frozen=True)
class Split:
    pass_: Pass
    whole: Problem
    shard: Problem  # Of one device's own elements.
    cuts: Mapping[Field, Cuts]

    def along(self, role: Role) -> list[Cuts]:
        """The cuts of each axis of a tensor."""
        return [self.cuts.get(field, ()) for field in fields(self.whole, role)]

    @property
    def summed(self) -> Cuts:
        """Devices that differ only in these hold parts of the same sums."""
        kept = fields(self.whole, self.pass_.result)
        return tuple(cut for field, cuts in self.cuts.items() if field not in kept for cut in cuts)

    @property
    def borders(self) -> dict[int, tuple[int, int]]:
        """How far windows reach into the shards before and after, along the axes where they do."""
        reach = {i: _reach(axis) for i, axis in enumerate(self.shard.axes) if i in self.cuts}
        return {i: ends for i, ends in reach.items() if any(ends)}

    @property
    def local(self) -> Problem:
        """What a device runs, with those borders added to x."""
        axes = list(self.shard.axes)
        for i, (before, after) in self.borders.items():
            size, low = axes[i].size + before + after, axes[i].low - before
            axes[i] = dataclasses.replace(axes[i], size=size, low=low)
        return dataclasses.replace(self.shard, axes=tuple(axes))

    @property
    def has_whole_result(self) -> bool:
        """Whether the local pass leaves nothing to add, so that a region can follow at once."""
        return not self.summed and not (self.borders and self.pass_ is Pass.DGRAD)


def _reach(axis: Axis) -> tuple[int, int]:
    return max(axis.low, 0), max(axis.least_high, 0)


def _divide_space(problem: Problem, i: int, parts: int) -> Problem | None:
    """Divides a spatial axis, if the shards of x and y line up and windows reach no further than
    the next shard."""
    axis = problem.axes[i]
    if not isinstance(axis.size, int) or axis.size != axis.out * axis.stride or axis.out % parts:
        return None
    axis = dataclasses.replace(axis, size=axis.size // parts, out=axis.out // parts)
    if max(*_reach(axis), -axis.low) > axis.size:
        return None
    return dataclasses.replace(problem, axes=(*problem.axes[:i], axis, *problem.axes[i + 1 :]))


def _divide(problem: Problem, field: str, parts: int) -> Problem | None:
    size, members = getattr(problem, field), problem.members
    if size % parts != 0:
        return None
    if field == "groups":
        # A device must hold whole members of a vmap, or a part of one.
        if members % parts != 0 and parts % members != 0:
            return None
        members = 1 if members % parts != 0 else members // parts
    return dataclasses.replace(problem, members=members, **{field: size // parts})


def choose_split(
    pass_: Pass, problem: Problem, given: Mapping[Role, Placement], parts: Parts
) -> Split:
    """Where tensors disagree, the batch and then space win, so that a kernel is gathered rather
    than activations. Among channels, the kernel's own cuts win."""
    kernel_first = [role for role in ("w", "y", "x") if role in pass_.operands]
    claims = [
        (field, cut)
        for role in (*kernel_first, pass_.result)
        if role in given
        for field, cuts in zip(fields(problem, role), given[role], strict=True)
        for cut in cuts
    ]
    claims.sort(key=lambda claim: (claim[0] != "batch", not isinstance(claim[0], int)))

    shard = problem
    chosen: dict[Field, Cuts] = {}
    for field, cut in claims:
        if field is None or not parts((*sum(chosen.values(), ()), cut)):
            continue
        count = parts((cut,)) or 1
        if isinstance(field, str):
            smaller = _divide(shard, field, count)
        else:
            smaller = None if field in chosen else _divide_space(shard, field, count)
        if smaller:
            shard, chosen[field] = smaller, (*chosen.get(field, ()), cut)
    return Split(pass_, problem, shard, chosen)


def factors_of(
    pass_: Pass, problem: Problem
) -> tuple[list[Sequence[str]], list[str], dict[str, int]]:
    """For `Operation.factors`: the operands' axes, the result's, and the sizes."""
    sizes: dict[str, int] = {}

    def of_axis(role: Role, axis: int, field: Field, size: int) -> str:
        if isinstance(field, int):
            along = problem.axes[field]
            name, shared = f"out{field}", along.out * (along.size == along.out * along.stride)
        else:
            name, shared = str(field), getattr(problem, field) if field else 0
        own = f"{role}{axis}"
        if shared <= 1:
            return own
        if shared == size:
            return name
        sizes.update({name: shared, own: size // shared})
        return f"({name} {own})"

    def axes(role: Role) -> list[str]:
        pairs = zip(fields(problem, role), problem.shape(role), strict=True)
        return [of_axis(role, axis, *pair) for axis, pair in enumerate(pairs)]

    return [*map(axes, pass_.operands)], axes(pass_.result), sizes


def _explicit_split(pass_: Pass, problem: Problem, a: Any, b: Any) -> Split:
    given = dict(zip(pass_.operands, map(explicit.cuts_of, (a, b)), strict=True))
    return choose_split(pass_, problem, given, explicit.parts_of(explicit.mesh_of(a, b)))


def result_sharding(pass_: Pass, problem: Problem, a: Any, b: Any) -> NamedSharding:
    """The result is split as the work is."""
    if axes := a.sharding.spec.unreduced | b.sharding.spec.unreduced:
        raise NotImplementedError(
            f"jax_cudnn_conv: an operand of the {pass_} of {problem} is unreduced over {set(axes)}."
            f" Complete its sum first, with jax.sharding.reshard."
        )
    mesh = explicit.mesh_of(a, b)
    cuts = _explicit_split(pass_, problem, a, b).along(pass_.result) if mesh.explicit_axes else []
    return NamedSharding(mesh, explicit.spec_of(cuts))
