"""A region's pointwise operations, by lax's names. ffi/region/operations.h has the same."""

from collections.abc import Callable

import jax
from jax import lax

_ARITHMETIC = (
    "add sub mul div neg sign abs max min logistic rsqrt sqrt exp expm1 log log1p tanh erf erfc "
    "sin cos pow"
)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
LOGIC: dict[str, Callable[..., jax.Array]] = {
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "not": lax.bitwise_not,
}

OPERATIONS: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(lax, name) for name in (*_ARITHMETIC.split(), *COMPARISONS)},
    **LOGIC,
    "select_n": lax.select_n,
}
