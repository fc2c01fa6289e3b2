"""One function under plain XLA and through `accelerate`: values, time and memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch

from jax_cudnn_conv import accelerate

from .hard_cases import Contest
from .reference import TOLERANCE, error
from .timing import gpu_time, start_profiler

_KINK_MARGIN, _RARE = 0.1, 0.01
_AS_GOOD = 1.25  # Of two equally precise results, the largest errors differ by about so much.


def _precisely(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        wide = (array.astype(jnp.promote_types(array.dtype, "float32")) for array in arrays)
        return function(*wide).astype(arrays[0].dtype)


class Duel:
    """Making one compiles and tunes. It keeps no arrays, so that many can wait to be timed."""

    def __init__(self, contest: Contest) -> None:
        start_profiler()
        self._contest = contest
        # Either side may be off by the suite's tolerance.
        self._tolerance = 2 * TOLERANCE[contest.dtype]
        with jax.enable_x64(contest.dtype == "float64"):
            self._types = contest.types()
            # Ours comes first, so that its kernels compile while XLA tunes.
            ours, xla = map(self._compile, (accelerate(contest.function), contest.function))
            self._programs = {"XLA": xla, "ours": ours}
            self._errors, self._xlas_errors = self._compare(ours, xla), [0.0] * 4
            if max(self._errors) > self._tolerance:  # It may be XLA that is off, or both.
                precise = self._compile(partial(_precisely, contest.function))
                self._errors, self._xlas_errors = (self._compare(p, precise) for p in (ours, xla))

    def _compile(self, function: Callable[..., jax.Array]) -> Any:
        return jax.jit(partial(self._contest.run, function)).lower(*self._types).compile()

    def _operands(self) -> list[torch.Tensor]:
        torch.manual_seed(0)
        dtype = getattr(torch, self._contest.dtype)
        x, w, *rest = (torch.randn(t.shape, dtype=dtype, device="cuda") for t in self._types)
        return [x, w / self._contest.fan_in**0.5, *rest]

    def _compare(self, program: Any, reference: Any) -> list[float]:
        """The errors of the result and of each gradient."""
        operands = self._operands()

        def run(program: Any) -> list[torch.Tensor]:
            results = jax.block_until_ready(program(*map(jax.dlpack.from_dlpack, operands)))
            return [torch.from_dlpack(result) for result in results]

        least_sizes = [0.0] * 4
        if self._contest.gradients:
            # A bias's gradient may be a single number, whose terms happen to cancel.
            least_sizes[3] = 0.5 * (operands[-1].numel() / operands[2].numel()) ** 0.5
            # A rounding can put a value on either side of a kink, so those get no cotangent.
            y, expected = run(program)[0], run(reference)[0]
            is_unsure = (y.sign() != expected.sign()) & (expected.abs() < _KINK_MARGIN)
            if (is_zero := expected == 0).sum() < _RARE * y.numel():  # Not relu's, but underflow.
                is_unsure |= is_zero
            operands[-1] = operands[-1].masked_fill(is_unsure, 0)
        errors = list(map(error, run(program), run(reference), least_sizes))
        torch.cuda.empty_cache()
        return errors

    def measure(self) -> dict[str, Any]:
        pairs = list(zip(self._errors, self._xlas_errors, strict=False))
        agrees = all(ours <= max(self._tolerance, _AS_GOOD * xla) for ours, xla in pairs)
        row: dict[str, Any] = {"name": self._contest.name, "agrees": agrees, "errors": pairs}
        row["error"] = max(self._errors)
        with jax.enable_x64(self._contest.dtype == "float64"):
            arrays = [*map(jax.dlpack.from_dlpack, self._operands())]
            for way, program in self._programs.items():
                us, kernels = gpu_time(partial(program, *arrays))
                mib = program.memory_analysis().temp_size_in_bytes / 2**20
                row[way] = {"us": us, "mib": mib, "kernels": kernels}
        return row
