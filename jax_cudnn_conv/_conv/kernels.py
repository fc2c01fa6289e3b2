"""Asks the native module which passes our own kernels can run."""

import functools
from typing import NamedTuple

import numpy as np

from .._runtime.custom_call import Attributes
from .._runtime.library import native
from .problem import ROLES, Pass, Problem, Role, Shape

_VERSION = 6  # ffi/conv/problem.h says what each added.
_NO_EPILOGUE = {"bias": 0, "residual": 0, "activation": "none", "slope": 0.0}


class Offer(NamedTuple):
    """By one family. ffi/conv/family.h has the meanings."""

    least_workspace: int
    leads: bool
    products_per_microsecond: float
    is_specific: bool  # Whether it is for one generation of GPU, so that cuDNN often runs instead.


def outputs_first(problem: Problem, role: Role) -> Shape:
    shape = problem.shape(role)
    return (shape[-1], *shape[:-1]) if role == "w" else shape


def describe(pass_: Pass, problem: Problem, dtype: np.dtype, result_dtype: np.dtype) -> Attributes:
    """A pass as the native module reads it: with w as our kernels want it, and no epilogue."""
    return {
        **_NO_EPILOGUE,
        "version": _VERSION,
        "pass": str(pass_),
        "dtype": dtype.name,
        "result_dtype": result_dtype.name,
        **{str(role): outputs_first(problem, role) for role in ROLES},
        "strides": problem.along("stride"),
        "dilation": problem.along("dilation"),
        "pad_low": problem.along("low"),
        "pad_high": problem.along("high"),
        "exact": int(dtype == np.float32 and not problem.uses_tensor_cores(dtype)),
        "outputs_last": 1,
    }


@functools.lru_cache(4096)
def _offers(pass_: Pass, problem: Problem, dtype: np.dtype, result_dtype: np.dtype) -> list[Offer]:
    return offers_for(describe(pass_, problem, dtype, result_dtype))


def offers_for(attributes: Attributes) -> list[Offer]:
    try:
        offers = native().kernel_offers(attributes)
    except ValueError:  # It is past the limits. If the plan comes to that, the call says so.
        return []
    return [Offer(*offer) for offer in offers]


def leading_offers(pass_: Pass, problem: Problem, dtype: np.dtype) -> list[Offer]:
    """Of the families that are likely to beat cuDNN."""
    return [offer for offer in _offers(pass_, problem, dtype, dtype) if offer.leads]


def portable_offers(pass_: Pass, problem: Problem, dtype: np.dtype) -> list[Offer]:
    """Of those, the ones that a program can count on, whichever GPU it runs on."""
    return [offer for offer in leading_offers(pass_, problem, dtype) if not offer.is_specific]


def least_workspace(pass_: Pass, problem: Problem, dtype: np.dtype) -> int | None:
    """The bytes that the leading families need, or None if there are none."""
    needs = [offer.least_workspace for offer in leading_offers(pass_, problem, dtype)]
    return max(*needs, 1 << 10) if needs else None


@functools.lru_cache(4096)
def specific_workspace(
    problem: Problem, dtype: np.dtype, result_dtype: np.dtype, capability: int, multiprocessors: int
) -> int | None:
    """The bytes that the weight-gradient kernels for that very GPU can use, if there are any."""
    if not _offers(Pass.WGRAD, problem, dtype, result_dtype):
        return None
    attributes = describe(Pass.WGRAD, problem, dtype, result_dtype)
    return native().specific_workspace(attributes, capability, multiprocessors)


def keeps_sums_in_float32(problem: Problem, dtype: np.dtype) -> bool:
    """Whether a family can give the weight gradient precisely, however long, and unrounded."""
    wide = np.dtype(np.float32) if dtype.itemsize == 2 else dtype
    return bool(_offers(Pass.WGRAD, problem, dtype, wide))
