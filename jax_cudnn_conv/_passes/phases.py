"""The weight gradient of a layer that both spreads its input out and has a stride.

A tap meets elements of x, rather than the zeros between them, only at every few positions of y.
Each such phase of y has its own taps, and their gradient is that of an ordinary layer.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._conv.call import Call
from .._conv.problem import Axis, Shape
from .._region.primitive import Devices
from .graph import PASS, Graph, Node, Type


class _Phase(NamedTuple):
    """Along one axis."""

    axis: Axis
    positions: range  # Of y.
    taps: range


def _phases(a: Axis, spread: int) -> list[_Phase]:
    y_step, tap_step = (spread // math.gcd(step, spread) for step in (a.stride, a.dilation))
    phases = []
    for first, tap in itertools.product(range(min(y_step, a.out)), range(min(tap_step, a.window))):
        start, rest = divmod(first * a.stride + tap * a.dilation - a.low, spread)
        if not rest:
            positions, taps = range(first, a.out, y_step), range(tap, a.window, tap_step)
            steps = a.stride * y_step // spread, a.dilation * tap_step // spread
            axis = Axis(a.size, len(taps), len(positions), *steps, low=-start)
            phases.append(_Phase(axis, positions, taps))
    return phases


def _pick(y: jax.Array, positions: tuple[range, ...]) -> jax.Array:
    starts, steps = zip(*((each.start, each.step) for each in positions), strict=True)
    return lax.slice(y, (0, *starts, 0), y.shape, (1, *steps, 1))


def _interleave(*parts: jax.Array, taps: Any, shape: Shape, dtype: np.dtype) -> jax.Array:
    """No two parts share a tap. A tap of none meets only zeros."""
    spread_out = []
    for part, own in zip(parts, taps, strict=True):
        edges = [(r.start, r.stop - 1 - r[-1], r.step - 1) for r in own]
        spread_out.append(lax.pad(part, np.zeros((), dtype), [*edges, (0, 0, 0), (0, 0, 0)]))
    return functools.reduce(lax.add, spread_out, jnp.zeros(shape, dtype))


def weight_gradient(
    graph: Graph, call: Call, spread: Shape, x: Node, y: Node, devices: Devices
) -> Node:
    """The call's problem has x as it is before it is spread out."""
    parts, taps = [], []
    for phase in itertools.product(*map(_phases, call.problem.axes, spread)):
        problem = dataclasses.replace(call.problem, axes=tuple(along.axis for along in phase))
        positions = tuple(along.positions for along in phase)
        picked = graph.apply(_pick, [y], Type(problem.shape("y"), y.dtype), positions=positions)
        own = dataclasses.replace(call, problem=problem)
        type_ = Type(problem.shape("w"), call.dtype)
        parts.append(graph.apply(PASS, [x, picked], type_, call=own, devices=devices))
        taps.append(tuple(along.taps for along in phase))
    shape, dtype = type_ = Type(call.problem.shape("w"), call.dtype)
    return graph.apply(_interleave, parts, type_, taps=tuple(taps), shape=shape, dtype=dtype)
