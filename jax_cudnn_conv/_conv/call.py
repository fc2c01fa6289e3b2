"""One pass with everything that its lowering depends on, but for the devices."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from .._runtime.options import Options
from . import xla
from .problem import Pass, Problem


@dataclasses.dataclass(frozen=True)
class Call:
    pass_: Pass
    problem: Problem
    operand_dtype: np.dtype
    dtype: np.dtype  # Of the result.
    options: Options

    def run_in_xla(self, a: jax.Array, b: jax.Array) -> jax.Array:
        if self.problem.is_empty:
            return self.zeros()
        return xla.run(self.pass_, self.problem, a, b, self.dtype)

    def zeros(self) -> jax.Array:
        return jnp.zeros(self.problem.shape(self.pass_.result), self.dtype)
