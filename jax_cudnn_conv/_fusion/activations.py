"""The activations that can run inside a convolution's kernel."""

import dataclasses
import math
import re
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from .spellings import SPELLINGS

Function = Callable[[jax.Array], jax.Array]
Activation = str | Function | None


@dataclasses.dataclass(frozen=True)
class _Definition:
    function: Callable[..., jax.Array]
    # The tangent from the result, the input's tangent and the slope, unless it takes the input.
    tangent: Callable[[jax.Array, jax.Array, float], jax.Array] | None = None
    is_piecewise_linear: bool = False
    # The argument of `function` that scales the negative side, and its default.
    slope: tuple[str, float] | None = None


def _in_pieces(function: Function) -> _Definition:
    """For one whose result lies in the same linear piece as its input."""
    return _Definition(function, lambda y, dz, _: jax.jvp(function, (y,), (dz,))[1], True)


# ffi/fusion/kernels/activations.h has the same names.
_DEFINITIONS = {
    "none": _Definition(lambda z: z, lambda y, dz, _: dz, True),
    "relu": _in_pieces(jax.nn.relu),
    "relu6": _in_pieces(jax.nn.relu6),
    "leaky_relu": _Definition(
        jax.nn.leaky_relu,
        # A negative result that underflows keeps its sign. `keeping_sign` does the rest.
        lambda y, dz, slope: jnp.where((y >= 0) & ~jnp.signbit(y), dz, slope * dz),
        is_piecewise_linear=True,
        slope=("negative_slope", 0.01),
    ),
    "elu": _Definition(
        jax.nn.elu, lambda y, dz, alpha: dz * jnp.where(y > 0, 1, y + alpha), slope=("alpha", 1.0)
    ),
    "sigmoid": _Definition(jax.nn.sigmoid, lambda y, dz, _: dz * (y * (1 - y))),
    "tanh": _Definition(jax.nn.tanh, lambda y, dz, _: dz * ((1 + y) * (1 - y))),
    "silu": _Definition(jax.nn.silu),
    "gelu": _Definition(jax.nn.gelu),
    "gelu_exact": _Definition(partial(jax.nn.gelu, approximate=False)),
    "hard_sigmoid": _Definition(
        jax.nn.hard_sigmoid,
        lambda y, dz, _: jax.jvp(jax.nn.hard_sigmoid, (6 * y - 3,), (dz,))[1],
        is_piecewise_linear=True,
    ),
    "hard_swish": _Definition(jax.nn.hard_swish),
}
ALIASES = {"swish": "silu", "hard_silu": "hard_swish"}
NAMES = tuple(name for name in _DEFINITIONS if name != "none")
SLOPES = {name: known.slope for name, known in _DEFINITIONS.items() if known.slope}
_LEAST_SLOPE = float(jnp.finfo(jnp.float16).tiny)
_LARGEST_SLOPE = float(jnp.finfo(jnp.float16).max)


@dataclasses.dataclass(frozen=True)
class Fusable:
    """One of `NAMES`, or "none". Calling it calls `jax.nn`, or one of its `SPELLINGS`."""

    name: str = "none"
    slope: float = 0.0
    spelling: str = ""

    def __call__(self, z: jax.Array) -> jax.Array:
        if self.spelling:
            return SPELLINGS[self.name][self.spelling](z, self.slope)
        function = _DEFINITIONS[self.name].function
        return function(z, self.slope) if self.name in SLOPES else function(z)

    def __bool__(self) -> bool:
        return self.name != "none"

    def __str__(self) -> str:
        return f"{self.name}({self.slope:g})" if self.name in SLOPES else self.name

    @property
    def derives_from_result(self) -> bool:
        """Whether the derivative follows from the result, so that the input need not be stored."""
        return _DEFINITIONS[self.name].tangent is not None and self.slope >= 0 and not self.spelling

    @property
    def is_piecewise_linear(self) -> bool:
        return _DEFINITIONS[self.name].is_piecewise_linear

    def tangent(self, y: jax.Array, dz: jax.Array) -> jax.Array:
        """The tangent of the result `y`, if it `derives_from_result`."""
        rule = _DEFINITIONS[self.name].tangent
        assert rule is not None
        return rule(y, dz, self.slope)

    def jvp(self, z: jax.Array, dz: jax.Array) -> tuple[jax.Array, jax.Array]:
        """In 16 bits, the terms of these derivatives would cancel to a few digits."""
        if self.name not in ("silu", "gelu", "gelu_exact") or self.spelling or z.dtype.itemsize > 2:
            return jax.jvp(self, (z,), (dz,))
        # Without the barrier, XLA would keep float32 terms from the forward pass.
        wide = jax.lax.optimization_barrier(z).astype(jnp.float32)
        _, slope = jax.jvp(self, (wide,), (jnp.ones_like(wide),))
        return self(z), dz * slope.astype(z.dtype)

    def keeping_sign(self, z: jax.Array) -> jax.Array:
        """As in a kernel, whose sums start from +0: -0 can only come of a negative input."""
        return self(jnp.where(z == 0, jnp.abs(z), z) if self.name == "leaky_relu" else z)


def is_slope(value: object) -> bool:
    """Whether it is a plain number that every dtype can hold. cuDNN would read 0 as relu."""
    return type(value) in (int, float) and _LEAST_SLOPE <= math.fabs(value) <= _LARGEST_SLOPE  # type: ignore[arg-type]


def _named(name: str) -> Fusable:
    return Fusable(name, SLOPES[name][1] if name in SLOPES else 0.0)


def _recognise(function: Function) -> Function:
    inner, keywords = function, {}
    if type(function) is partial and not function.args:
        inner, keywords = function.func, function.keywords
    match next((name for name in NAMES if _DEFINITIONS[name].function is inner), None), keywords:
        case str(name), _ if not keywords:
            return _named(name)
        case "gelu", {"approximate": bool(approximate), **others} if not others:
            return _named("gelu" if approximate else "gelu_exact")
        case str(name), _ if name in SLOPES and list(keywords) == [SLOPES[name][0]]:
            (slope,) = keywords.values()
            if is_slope(slope):
                return Fusable(name, float(slope))
    return function


def _bare(name: str) -> str:
    """So that PyTorch's "Hardswish" and "LeakyReLU" are understood."""
    return re.sub(r"[\s_-]", "", name).lower()


def resolve_activation(caller: str, activation: Activation) -> Function:
    """A `Fusable` if it stands for one."""
    if activation is None:
        return Fusable()
    if callable(activation):
        return _recognise(activation)
    if isinstance(activation, str):
        spellings = {name: name for name in NAMES} | ALIASES
        known = {_bare(spelling): name for spelling, name in spellings.items()}
        if _bare(activation) in known:
            return _named(known[_bare(activation)])
    raise ValueError(
        f"{caller}: activation must be None, a function, or one of {', '.join(NAMES)}. "
        f"Got {activation!r}."
    )
