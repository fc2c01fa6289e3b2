"""One drawn case through `accelerate`, against plain JAX on the CPU in float32 or more."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._accelerate import accelerate
from ..._api.explain import explain
from ..._api.explain.explanation import Explanation
from .drawn_layer import DrawnLayer, draw
from .drawn_norm import DrawnNorm, draw_norm

Case = DrawnLayer | DrawnNorm

_MOST_ELEMENTS, _MOST_FLOPS = 1 << 21, 1e9  # For which the CPU takes about a second.
# On `_error`. The values are rounded several times on their way, and float32 may use TF32.
_BOUNDS = {"bfloat16": 6e-2, "float16": 1e-2, "float32": 1e-2, "float64": 1e-11}
_KINK_MARGIN = 0.15


class Outcome(NamedTuple):
    error: float  # As a share of its bound.
    worst: str  # The array that has it.
    explanation: Explanation


def draw_case(seed: int) -> Case:
    if seed % 4 == 3:
        return draw_norm(seed)
    return dataclasses.replace(draw(seed, _MOST_ELEMENTS, _MOST_FLOPS), gradients=True)


def _passes(
    function: Callable[..., jax.Array], dy: jax.Array, *operands: jax.Array
) -> list[jax.Array]:
    y, pullback = jax.vjp(function, *operands)
    return [y, *pullback(dy)]


def _error(actual: np.ndarray, expected: np.ndarray, least_size: float) -> float:
    """The largest of any element, as a share of its own size plus the typical size."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    typical = math.sqrt(np.sum(expected**2) / max(np.count_nonzero(expected), 1))
    with np.errstate(invalid="ignore"):
        shares = abs(actual - expected) / (abs(expected) + (max(typical, least_size) or 1))
    return float(np.nan_to_num(shares, nan=np.inf, posinf=np.inf).max())


def run_case(case: Case, seed: int) -> Outcome:
    rng, dtype = np.random.default_rng(seed), jnp.dtype(case.dtype)
    wide = jnp.promote_types(dtype, jnp.float32)
    x, *parameters = (rng.standard_normal(shape) for shape in case.shapes)
    kernel_rank = parameters[0].ndim
    scaled = (p / (case.fan_in**0.5 if p.ndim == kernel_rank else 2) for p in parameters)
    operands = [array.astype(dtype) for array in (x, *scaled)]

    with jax.enable_x64(case.dtype == "float64"):
        precise = jax.device_put([a.astype(wide) for a in operands], jax.devices("cpu")[0])
        dy = rng.standard_normal(jax.eval_shape(case, *precise).shape).astype(dtype)
        if case.activation in ("relu", "leaky_relu"):
            # A rounding can put a value on either side of the kink, so those get no cotangent.
            dy[abs(np.asarray(jax.jit(case.before_activation)(*precise))) < _KINK_MARGIN] = 0
        expected = jax.jit(partial(_passes, case))(dy.astype(wide), *precise)
        ours = partial(_passes, accelerate(case))
        actual = jax.device_get(jax.jit(ours)(dy, *operands))
        explanation = explain(ours, dy, *operands)

    # A bias's gradient may be a single number, whose terms happen to cancel.
    sums = [0 if p.ndim == kernel_rank else 0.5 * math.sqrt(dy.size / p.size) for p in parameters]
    errors = list(map(_error, actual, jax.device_get(expected), [0, 0, *sums]))
    names = ["the result", *(f"the gradient of argument {i}" for i in range(len(operands)))]
    bound = _BOUNDS[case.dtype] * (2 if isinstance(case, DrawnNorm) else 1)  # It rounds more often.
    return Outcome(max(errors) / bound, names[np.argmax(errors)], explanation)
