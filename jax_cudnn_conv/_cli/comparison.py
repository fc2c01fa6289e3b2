"""Checks and times each pass of a layer beside lax."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._api.compare.measuring import milliseconds, prepare
from .._api.explain import explain
from .._api.explain.explanation import Explanation
from .._runtime.options import options
from .._runtime.progress import progress
from .layer import PASSES, Function, Layer, Tensors

# Of the result's norm. Both sides round, and float32 may use TF32.
_MAX_DIFFERENCE = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 2e-3, "float64": 1e-10}
_ROUND_SECONDS = 0.02


class Comparison(NamedTuple):
    our_microseconds: float
    lax_microseconds: float
    difference: float
    agrees: bool
    explanation: Explanation = Explanation()


def _measure(function: Function, tensors: Tensors) -> tuple[jax.Array, float]:
    """The result, and the microseconds for one of many calls in a row."""
    step = prepare(function, [tensors])
    return step.call(), 1e3 * milliseconds(step.call, round_seconds=_ROUND_SECONDS)[0]


@jax.jit
def _difference(ours: jax.Array, theirs: jax.Array) -> jax.Array:
    wide = jnp.promote_types(ours.dtype, jnp.float32)
    ours, theirs = ours.astype(wide), theirs.astype(wide)
    return jnp.linalg.norm(ours - theirs) / (jnp.linalg.norm(theirs) + jnp.finfo(wide).tiny)


def compare(layer: Layer, label: str = "") -> Iterator[Comparison]:
    """Yields a comparison for each pass, in the order of `PASSES`."""
    with progress(f"{label}drawing random data"):
        tensors = layer.random_tensors()
    passes = zip(PASSES, layer.our_passes(), layer.lax_passes(), strict=True)
    for number, (name, ours, theirs) in enumerate(passes, 1):
        step = f"{label}{name} ({number} of {len(PASSES)})"
        with progress(f"{step}: ours"), options(fallback="error"):
            result, our_time = _measure(ours, tensors)
            explanation = explain(ours, tensors)
        with progress(f"{step}: XLA is tuning its own, which can take a minute"):
            expected, their_time = _measure(theirs, tensors)
        difference = float(_difference(result, expected))
        agrees = difference < _MAX_DIFFERENCE[layer.dtype]
        yield Comparison(our_time, their_time, difference, agrees, explanation)


def total(passes: list[Comparison]) -> Comparison:
    ours, theirs, differences, agreements, _ = zip(*passes, strict=True)
    return Comparison(sum(ours), sum(theirs), float(np.max(differences)), all(agreements))
