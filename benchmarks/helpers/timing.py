"""One clock for JAX and PyTorch: how long a call keeps the GPU busy, by CUPTI's records."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

_SAMPLES = 9
_ATTEMPTS = 3


def _busy_times(events: Sequence[Any]) -> list[tuple[str, float]]:
    """Counts overlaps once. XLA launches kernels early, which then wait for the one before."""
    times, covered = [], 0.0
    for event in events:
        start, end = event.time_range.start, event.time_range.end
        times.append((event.name, max(end - max(start, covered), 0.0)))
        covered = max(covered, end)
    return times


def gpu_time(call: Callable[[], Any]) -> tuple[float, list[tuple[str, float]]]:
    """A warmed-up call's median microseconds, and that sample's kernels, copies and fills."""

    def run() -> None:
        jax.block_until_ready(call())
        torch.cuda.synchronize()

    run()
    activities = [torch.profiler.ProfilerActivity.CUDA]
    for _ in range(_ATTEMPTS):  # CUPTI now and then loses a record.
        with torch.profiler.profile(activities=activities, acc_events=True) as profile:
            for _ in range(_SAMPLES):
                run()
        events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
        events.sort(key=lambda event: event.time_range.start)
        count, rest = divmod(len(events), _SAMPLES)
        if count and not rest:
            samples = [_busy_times(events[i : i + count]) for i in range(0, len(events), count)]
            timed = sorted((sum(time for _, time in sample), sample) for sample in samples)
            return timed[_SAMPLES // 2]
    raise RuntimeError(f"the profiler saw {len(events)} GPU events in {_SAMPLES} equal calls")


@functools.cache
def start_profiler() -> None:
    """Its first use takes seconds."""
    gpu_time(lambda: torch.zeros(1, device="cuda"))
