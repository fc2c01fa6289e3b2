"""Judges each accelerated array by the rounding that plain XLA shows in it against float32."""

import dataclasses
import enum
import math
import statistics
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
_NOISE = 0.1  # From this share of its own norm on, an error has swamped the values.
_WORST_UNITS = 4  # The worst of many elements is off by so many roundings.


class Label(NamedTuple):
    kind: str  # "results" or "gradients"
    name: str
    number: int


class Flaw(enum.StrEnum):
    """Why an array does not agree, the gravest first."""

    NON_FINITE = "NAN OR INF"  # It has one where neither other run has, or lacks one of theirs.
    TOO_FAR = "TOO FAR"
    ELEMENTS = "ELEMENTS OFF"
    UNJUDGED = "NOT JUDGED"  # It is all NaNs in every run, or there is no run in float32.


@dataclasses.dataclass(frozen=True)
class Difference:
    """Each figure is the norm of a difference, as a share of the values' own norm."""

    kind: str  # "results" or "gradients"
    name: str  # empty for all of that kind together, which has the gravest flaw of any
    between: float  # accelerated and plain
    accelerated: float | None  # and float32, if that could be run
    plain: float | None  # likewise
    flaw: Flaw | None

    @property
    def agrees(self) -> bool:
        return self.flaw is None


def _units(jaxpr: Jaxpr) -> Iterator[float]:
    for equation in jaxpr.eqns:
        for atom in (*equation.invars, *equation.outvars):
            yield _UNITS.get(str(getattr(atom.aval, "dtype", "")), 0)
        for inner in jaxprs_in_params(equation.params):
            yield from _units(inner)


def unit_of_rounding(jaxpr: Jaxpr, compute_dtype: str | None = None) -> float:
    """The relative rounding error of the program's coarsest dtype."""
    return max(_LEAST_UNIT, *_units(jaxpr), _UNITS.get(compute_dtype or "", 0))


def _norm(array: np.ndarray) -> float:
    """NumPy's own would wake BLAS's threads for each of a model's thousands of arrays."""
    return math.sqrt(np.sum(abs(array) ** 2))


def _are_alike(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Whether both are finite, both NaN, or the same infinity."""
    return (np.isfinite(a) & np.isfinite(b)) | (np.isnan(a) & np.isnan(b)) | (a == b)


def _worst_errors(plain: np.ndarray, fast: np.ndarray, precise: np.ndarray) -> tuple[float, float]:
    """Plain XLA's and ours, each as a share of its element's size plus the typical size. That is
    taken where the two ways differ, so that a mask's huge fill value hides nothing."""
    if not (differ := plain != fast).any():
        return 0, 0
    typical = max(_norm(a[differ]) for a in (plain, precise)) / math.sqrt(differ.sum())
    sizes = np.maximum(abs(precise) + typical, np.finfo(np.float64).tiny)
    return float(np.max(abs(plain - precise) / sizes)), float(np.max(abs(fast - precise) / sizes))


class _Gap:
    """How far the three ways' values of one array are apart, over the runs that are added."""

    def __init__(self, unit: float) -> None:
        self._unit, self._margin = unit, float(_MARGIN)
        self.norms = np.zeros(4)  # Of the values, and of a `Difference`'s three differences.
        self._worst: list[float] = []  # For each run, over what rounding explains, which is 1.
        self._first_flaw: Flaw | None = None
        self._plain_size = self._plain_movement = 0.0
        self._last_plain: np.ndarray | None = None  # Kept only while the array is in doubt.

    def add(self, plain: np.ndarray, fast: np.ndarray, precise: np.ndarray | None) -> None:
        wide = np.complex128 if jnp.iscomplexobj(plain) else np.float64
        has_reference, plain, fast = precise is not None, plain.astype(wide), fast.astype(wide)
        precise = plain if precise is None else precise.astype(wide)
        # Only the first run counts here: perturbing may take later ones out of a function's domain.
        if not self._worst:
            self._margin = _MARGIN + _LUCK / max(int(np.isfinite(fast).sum()), 1)
            if not (_are_alike(fast, plain) | _are_alike(fast, precise)).all():
                self._first_flaw = Flaw.NON_FINITE
            elif not has_reference or (fast.size and np.isnan(fast).all()):
                self._first_flaw = Flaw.UNJUDGED
        # Where only one of the other two is finite, it stands for both.
        precise = np.where(np.isfinite(precise), precise, plain)
        plain = np.where(np.isfinite(plain), plain, precise)
        finite_plain = np.where(np.isfinite(plain), plain, 0)
        if self._last_plain is not None:
            moved = _norm(finite_plain - self._last_plain)
            self._plain_movement = math.hypot(self._plain_movement, moved)
        is_finite = np.isfinite(fast) & np.isfinite(precise)
        plain, fast, precise = (a[is_finite] for a in (plain, fast, precise))
        # A gradient that should be zero is all noise, so its size is the largest of the three.
        size = max(map(_norm, (plain, fast, precise)))
        gaps = map(_norm, (fast - plain, fast - precise, plain - precise))
        self.norms = np.hypot(self.norms, [size, *gaps])
        self._plain_size = math.hypot(self._plain_size, _norm(plain))
        theirs, ours = _worst_errors(plain, fast, precise)
        self._worst.append(ours / (self._margin * max(theirs, _WORST_UNITS * self._unit)))
        self._last_plain = finite_plain if self.is_in_doubt else None

    @property
    def excess(self) -> float:
        """The whole array's error as a multiple of what rounding explains."""
        size, _, ours, theirs = self.norms.tolist()
        return ours and ours / (self._margin * max(theirs, self._unit * size))

    @property
    def is_noise(self) -> bool:
        """Whether rounding swamps it under plain XLA too. A float32 run may share its noise with
        the reference, but then it still jumps between runs that are only a rounding apart."""
        return bool(max(self.norms[-1], self._plain_movement) > _NOISE * self._plain_size)

    @property
    def is_in_doubt(self) -> bool:
        """Whether more runs could clear it."""
        return self.flaw in (Flaw.TOO_FAR, Flaw.ELEMENTS)

    @property
    def flaw(self) -> Flaw | None:
        if self._first_flaw or not self.excess <= 1:
            return self._first_flaw or Flaw.TOO_FAR
        # One rounding across a relu's kink can move a few elements far, but not in most runs.
        return None if statistics.median(self._worst) <= 1 else Flaw.ELEMENTS


def _gravity(flaw: Flaw | None) -> int:
    return [None, *reversed(Flaw)].index(flaw)


class Gaps:
    """The gaps of all of a program's arrays."""

    def __init__(self, labels: Sequence[Label], unit: float) -> None:
        self._unit, self._gaps = unit, {label: _Gap(unit) for label in labels}
        self._open = set(labels)  # Those that further runs are added to.
        self._is_precise = False

    def add(
        self,
        plain: Sequence[np.ndarray],
        fast: Sequence[np.ndarray],
        precise: Mapping[Label, np.ndarray],
    ) -> None:
        self._is_precise = bool(precise)
        with np.errstate(all="ignore"):
            for (label, gap), a, b in zip(self._gaps.items(), plain, fast, strict=True):
                if label in self._open:
                    gap.add(a, b, precise.get(label))

    @property
    def is_in_doubt(self) -> bool:
        return any(gap.is_in_doubt for gap in self._gaps.values())

    def restart_noise(self) -> bool:
        """Starts afresh on the arrays that are in doubt and noise, and leaves further runs to them.
        Returns whether there are any."""
        self._open = {label for label, g in self._gaps.items() if g.is_in_doubt and g.is_noise}
        self._gaps |= {label: _Gap(self._unit) for label in self._open}
        return bool(self._open)

    def _difference(self, kind: str, name: str, gaps: Sequence[_Gap]) -> Difference:
        size, *norms = (
            math.hypot(*column) for column in zip(*(g.norms for g in gaps), strict=True)
        )
        between, fast, plain = (norm / (size or 1) for norm in norms)
        flaw = max((gap.flaw for gap in gaps), key=_gravity)
        if not self._is_precise:
            return Difference(kind, name, between, None, None, flaw)
        return Difference(kind, name, between, fast, plain, flaw)

    def differences(self) -> tuple[Difference, ...]:
        """For each kind, all its arrays together, and then each alone, the worst first."""
        differences = []
        for kind in dict.fromkeys(label.kind for label in self._gaps):
            own = [(label.name, gap) for label, gap in self._gaps.items() if label.kind == kind]
            own.sort(key=lambda pair: (_gravity(pair[1].flaw), pair[1].excess), reverse=True)
            differences.append(self._difference(kind, "", [gap for _, gap in own]))
            differences += [self._difference(kind, name, [gap]) for name, gap in own]
        return tuple(differences)
