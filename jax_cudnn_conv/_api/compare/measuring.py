"""A compiled function's first call, memory and wall time."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

_ROUNDS = 3
# The host takes half a step to launch the first one, so short rounds would time the host.
_ROUND_SECONDS = 0.4
_MOST_CALLS = 200


@dataclasses.dataclass(frozen=True)
class Step:
    """A compiled function that has run once."""

    compiled: Callable[..., Any]
    arguments: Sequence[Any]
    first_call_seconds: float
    bytes: int  # What XLA plans for it: arguments, results and temporaries.

    def call(self) -> Any:
        return self.compiled(*self.arguments)


def prepare(fn: Callable[..., Any], arguments: Sequence[Any]) -> Step:
    jax.block_until_ready(arguments)
    start = time.perf_counter()
    compiled = jax.jit(fn).lower(*arguments).compile()
    jax.block_until_ready(compiled(*arguments))
    seconds = time.perf_counter() - start
    plan: Any = compiled.memory_analysis()
    size = plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes
    return Step(compiled, arguments, seconds, size)


def _seconds(call: Callable[[], Any], count: int) -> float:
    start = time.perf_counter()
    # Each result is dropped at once, so that the next gets its memory, as in a training loop that
    # donates its state. If buffers move, XLA updates its CUDA graph, and the host sets the pace.
    for _ in range(count - 1):
        call()
    jax.block_until_ready(call())
    return (time.perf_counter() - start) / count


def milliseconds(*calls: Callable[[], Any], round_seconds: float = _ROUND_SECONDS) -> list[float]:
    """Times each as one of many calls in a row. They take turns, so that a drifting clock favours
    none."""
    # A call after a pause can take several times as long, which would make the rounds too short.
    estimates = [min(_seconds(call, 1) for _ in range(3)) for call in calls]
    counts = [min(math.ceil(round_seconds / seconds), _MOST_CALLS) for seconds in estimates]
    rounds = [list(map(_seconds, calls, counts)) for _ in range(_ROUNDS)]
    return [1e3 * statistics.median(times) for times in zip(*rounds, strict=True)]
