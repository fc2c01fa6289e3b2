"""Checks and normal forms for the arguments that several entry points share.

`caller` is the public name that an error message starts with.
"""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

Sizes = int | Sequence[int]
LARGEST_INT = 2**63 - 1  # XLA's.


def as_int(value: Any) -> int | None:
    """The value of any kind of integer scalar, else None."""
    try:
        return None if isinstance(value, bool | np.bool_) else operator.index(value)
    except TypeError:
        return None


def as_list(value: Any) -> list[Any] | None:
    """The items of any kind of sequence, else None."""
    try:
        return None if isinstance(value, str) else list(value)
    except TypeError:
        return None


def per_axis(caller: str, name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """An int, or one for each spatial axis, as a tuple."""
    items = as_list(value)
    sizes = [as_int(item) for item in ([value] * rank if items is None else items)]
    valid = tuple(size for size in sizes if size is not None and size >= least)
    if not len(valid) == len(sizes) == rank:
        raise ValueError(
            f"{caller}: {name} must be an int of at least {least}, or {rank} of them, one for each "
            f"spatial axis. Got {value!r}."
        )
    if max(valid, default=0) > LARGEST_INT:
        raise ValueError(f"{caller}: {name} must be at most {LARGEST_INT}. Got {value!r}.")
    return valid


def result_dtype(caller: str, x: jax.Array, w: jax.Array, preferred: DTypeLike | None) -> np.dtype:
    if x.dtype != w.dtype:
        raise TypeError(
            f"{caller}: x is {x.dtype} but w is {w.dtype}, and they must have one dtype. "
            f"Cast one of them, for example with w.astype(x.dtype)."
        )
    if preferred is None:
        return x.dtype
    try:
        # lax has the last word on which result types go with which operands.
        probe = jax.ShapeDtypeStruct((1, 1, 1), x.dtype)
        return jax.eval_shape(
            lambda a: lax.conv(a, a, (1,), "VALID", preferred_element_type=jnp.dtype(preferred)),
            probe,
        ).dtype
    except TypeError as error:
        raise TypeError(
            f"{caller}: preferred_element_type={preferred!r} does not suit {x.dtype} operands. "
            f"{error}"
        ) from None
