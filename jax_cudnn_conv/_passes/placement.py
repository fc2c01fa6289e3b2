"""Carries what the program says of an array's sharding over to another view of its elements."""

import math
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from .._sharding import explicit
from .._sharding.operation import Cuts
from .graph import Node, Type
from .views import View, by_axis


def _ends(view: View) -> list[int]:
    """For each axis, the base's stride at which its slowest digit ends. Shards cut that."""
    axes = by_axis(view.digits, view.shape) or [()] * len(view.shape)
    return [axis[0].size * axis[0].stride if axis else 0 for axis in axes]


def _carried(entries: Any, source: View, target: View, blank: Any) -> list[Any]:
    by_end = {end: entry for end, entry in zip(_ends(source), entries, strict=False) if end}
    return [by_end.get(end, blank) for end in _ends(target)]


def carried_cuts(type_: Any, source: View, target: View) -> tuple[Cuts, ...]:
    """The cuts of the target. Those that have no even match are left out, which costs a copy but
    changes no value."""
    cuts, mesh = _carried(explicit.cuts_of(type_), source, target, ()), type_.sharding.mesh
    return tuple(
        () if size % math.prod(mesh.shape[name] for name in names) else names
        for names, size in zip(cuts, target.shape, strict=True)
    )


def _constrain(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, sharding)


def constraint_on_base(node: Node, view: View) -> View | None:
    """Moves a sharding constraint to the base, so that it forces no transpose and no upsampling."""
    sharding, base = node.params["sharding"], view.base
    is_plain = isinstance(sharding, NamedSharding) and sharding.mesh.are_all_axes_auto
    if not is_plain or node.params["layout"] is not None or not (base.anchor or view.repeats):
        return None
    entries = _carried(sharding.spec, view, View.of(view.graph, base), None)
    if sum(entry is not None for entry in entries) < sum(e is not None for e in sharding.spec):
        return None
    moved = sharding.update(spec=PartitionSpec(*entries))
    constrained = view.graph.apply(_constrain, [base], Type(base.shape, base.dtype), sharding=moved)
    constrained.anchor = base.anchor
    return view._replace(base=constrained)
