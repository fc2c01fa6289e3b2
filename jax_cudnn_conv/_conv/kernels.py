"""Asks the native module which engines can run a pass, and how fast they should be."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from .._runtime.custom_call import Attributes
from .._runtime.library import native
from .._runtime.target import Target
from .problem import ROLES, Pass, Problem, Role, Shape

_VERSION = 7  # ffi/conv/problem.h says what each added.


class Kernel(NamedTuple):
    """What one family says of a pass. ffi/conv/family.h has the meanings."""

    family: str
    microseconds: float
    least_workspace: int
    is_favourite: bool


def outputs_first(problem: Problem, role: Role) -> Shape:
    shape = problem.shape(role)
    return (shape[-1], *shape[:-1]) if role == "w" else shape


def describe(pass_: Pass, problem: Problem, dtype: np.dtype, result_dtype: np.dtype) -> Attributes:
    """A pass as the native module reads it: with w as our kernels want it, and no region."""
    return {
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


@dataclasses.dataclass(frozen=True)
class Engines:
    """The engines that may race for a pass on the target. `engine` is a value of that option."""

    target: Target
    engine: str = "auto"

    @property
    def _source(self) -> str:
        # A cuDNN engine that is named must get the plan under which `explain` printed it.
        return "auto" if "/eng" in self.engine else self.engine

    def estimate(self, attributes: Attributes) -> tuple[float, list[Kernel]]:
        """cuDNN's microseconds, and our families that have a chance, the fastest first."""
        try:
            cudnn, kernels = native().estimate(attributes, self.target.capability, self._source)
        except ValueError:  # It is past the limits. If the plan comes to that, the call says so.
            return 0.0, []
        return cudnn, [Kernel(*kernel) for kernel in kernels]

    def region_workspace(self, attributes: Attributes) -> int | None:
        """What the engines need to run the call's region. None if they gain nothing by it."""
        return native().region_workspace(attributes, self.target.capability, self._source)

    def take_pieces(self, attributes: Attributes) -> bool:
        """Whether the likely winner uses the call's pieces where they lie. Any other engine needs
        memory outside of XLA's pool for them, so the GPU must be known."""
        if self.target.is_portable or "/" in self.engine:
            return False
        return native().takes_pieces(attributes, self.target.capability, self.engine)

    def estimates(
        self, pass_: Pass, problem: Problem, dtype: np.dtype, result_dtype: np.dtype | None = None
    ) -> "Estimates":
        return _estimates(
            self, pass_, problem, dtype, dtype if result_dtype is None else result_dtype
        )


class Estimates(NamedTuple):
    """The engines that race for one pass."""

    cudnn_microseconds: float
    kernels: list[Kernel]
    outputs_last: bool  # How those kernels want w. cuDNN's fast engines want its outputs first.


@functools.lru_cache(4096)
def _estimates(
    engines: Engines, pass_: Pass, problem: Problem, dtype: np.dtype, result_dtype: np.dtype
) -> Estimates:
    attributes = describe(pass_, problem, dtype, result_dtype)
    if pass_ is Pass.FPROP and dtype == np.float32:  # wgmma takes 32-bit operands only K-major.
        cudnn, kernels = engines.estimate({**attributes, "outputs_last": 0})
        if any(kernel.family == "hopper" for kernel in kernels):
            return Estimates(cudnn, kernels, False)
    cudnn, kernels = engines.estimate(attributes)
    return Estimates(cudnn, kernels, bool(kernels))


@functools.lru_cache(4096)
def specific_workspace(
    problem: Problem, dtype: np.dtype, result_dtype: np.dtype, target: Target
) -> int | None:
    """All that a weight gradient needs if only the kernels for that very GPU race. Any other GPU
    can still run it in that."""
    attributes = describe(Pass.WGRAD, problem, dtype, result_dtype)
    return native().specific_workspace(attributes, target.capability, target.multiprocessors)
