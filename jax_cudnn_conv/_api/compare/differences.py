"""Judges the accelerated values by the rounding that plain XLA shows against float32."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

_MARGIN = 3  # Two correct ways of rounding can differ in their errors by so much.
_LUCK = 30  # XLA may hit an array of a few numbers by chance, so those get a wider margin.
# float32 may be multiplied as TF32, and float64's sums may be taken in another order.
_UNITS = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-11}
_LEAST_UNIT = 2.0**-36


class Label(NamedTuple):
    kind: str  # "results" or "gradients"
    name: str
    number: int


@dataclasses.dataclass(frozen=True)
class Difference:
    """Each figure is the norm of a difference, as a share of the values' own norm."""

    kind: str  # "results" or "gradients"
    name: str  # empty for all of that kind together
    between: float  # accelerated and plain
    accelerated: float | None  # and float32, if that could be run
    plain: float | None  # likewise
    excess: float  # over what rounding explains, which is 1; NaN if plain XLA is not finite

    @property
    def agrees(self) -> bool:
        return not self.excess > 1


def _units(jaxpr: Jaxpr) -> Iterator[float]:
    for equation in jaxpr.eqns:
        for atom in (*equation.invars, *equation.outvars):
            yield _UNITS.get(str(getattr(atom.aval, "dtype", "")), 0)
        for inner in jaxprs_in_params(equation.params):
            yield from _units(inner)


def unit_of_rounding(jaxpr: Jaxpr) -> float:
    """Of its coarsest dtype."""
    return max(_LEAST_UNIT, *_units(jaxpr), 0)


def _norm(array: np.ndarray) -> float:
    """NumPy's own would wake BLAS's threads for each of a model's thousands of arrays."""
    return math.sqrt(np.sum(abs(array) ** 2))


def _norms(plain: np.ndarray, fast: np.ndarray, precise: np.ndarray) -> list[float]:
    """Of the values, and of the three differences. A gradient that should be zero is all noise,
    so its size is the largest of the three."""
    wide = np.complex128 if jnp.iscomplexobj(plain) else np.float64
    # Masked scores, say, are infinite on purpose.
    is_kept = np.isfinite(plain) | (plain != fast)
    plain, fast, precise = (np.asarray(a)[is_kept].astype(wide) for a in (plain, fast, precise))
    with np.errstate(all="ignore"):
        size = np.fmax.reduce([_norm(a) for a in (plain, fast, precise)])
        gaps = (fast - plain, fast - precise, plain - precise)
        return [float(size), *(_norm(gap) for gap in gaps)]


def _judged(
    kind: str, name: str, norms: Sequence[float], usual: float, margin: float, is_precise: bool
) -> Difference:
    between, fast, plain = (gap / (norms[0] or 1) for gap in norms[1:])
    excess = math.nan
    if math.isfinite(plain):
        excess = fast / (margin * max(plain, usual)) if math.isfinite(fast) else math.inf
    if not is_precise:  # Then only a value that is no longer finite is known to be wrong.
        return Difference(kind, name, between, None, None, excess if excess == math.inf else 0)
    return Difference(kind, name, between, fast, plain, excess)


class Gaps:
    """How far a program's arrays are apart, pooled over the runs that are added."""

    def __init__(self, labels: Sequence[Label], unit: float) -> None:
        self._labels, self._unit = labels, unit
        self._norms = np.zeros((len(labels), 4))
        self._sizes, self._is_precise = [0] * len(labels), False

    def add(
        self,
        plain: Sequence[np.ndarray],
        fast: Sequence[np.ndarray],
        precise: Mapping[Label, np.ndarray],
    ) -> None:
        arrays = zip(self._labels, plain, fast, strict=True)
        norms = [_norms(a, b, precise.get(label, a)) for label, a, b in arrays]
        self._norms = np.hypot(self._norms, norms)
        self._sizes, self._is_precise = [a.size for a in plain], bool(precise)

    def differences(self) -> tuple[Difference, ...]:
        """For each kind, all its arrays together, and then each alone, the worst first."""
        differences = []
        for kind in dict.fromkeys(label.kind for label in self._labels):
            rows = zip(self._labels, self._norms.tolist(), self._sizes, strict=True)
            labels, norms, sizes = zip(*(row for row in rows if row[0].kind == kind), strict=True)
            margins = [_MARGIN + _LUCK / max(size, 1) for size in (sum(sizes), *sizes)]
            together = [math.hypot(*column) for column in zip(*norms, strict=True)]
            whole = _judged(kind, "", together, self._unit, margins[0], self._is_precise)
            usual = max(self._unit, whole.plain or 0)
            each = [
                _judged(kind, label.name, own, usual, margin, self._is_precise)
                for label, own, margin in zip(labels, norms, margins[1:], strict=True)
            ]
            each.sort(key=lambda d: (d.excess, d.between), reverse=True)
            differences += [whole, *each]
        return tuple(differences)
