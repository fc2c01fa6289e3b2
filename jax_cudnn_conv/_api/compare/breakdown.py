"""Where a call's time on the GPU goes, by JAX's profiler."""

import collections
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

_CALLS = 3
# The first that matches a kernel's name. XLA names a fusion after its emitter and its operations.
_KINDS = {
    "our convolutions": r"^(hopper|depthwise|narrow|thin|direct)_|^sum_partials",
    "our separate sums and epilogues": r"^region_",
    "matrix products": r"^(gemm_|triton_|nvjet_)|cublas|cutlass::|xmma_gemm|gemv",
    "XLA's reductions": r"^(input|loop|wrapped)_.*(reduce|scatter)",
    "copies and transposes": r"(?i)^(mem(cpy|set)|copy_|((input|loop|wrapped)_)?transpose)",
    "XLA's element-wise kernels": r"^(input|loop|wrapped)_|fusion",
    "communication": r"(?i)nccl",
    "cuDNN": r"(?i)cudnn|conv|grad|fprop|nhwc|nchw|fft|tensorTransform|flip_filter",
    "other kernels": r"",
}


def _busy_times(events: Iterable[Any]) -> collections.Counter[str]:
    """Nanoseconds, with overlaps counted once: a kernel may start early, and wait."""
    times, covered = collections.Counter[str](), 0
    for event in sorted(events, key=lambda event: event.start_ns):
        kind = next(kind for kind, pattern in _KINDS.items() if re.search(pattern, event.name))
        times[kind] += max(event.end_ns - max(event.start_ns, covered), 0)
        covered = max(covered, event.end_ns)
    return times


def read_profile(profile: Any, calls: int) -> dict[str, float]:
    """Milliseconds for a call on the busiest GPU, by kind of kernel, the largest first."""
    gpus = [
        _busy_times(
            e for line in plane.lines if line.name.startswith("Stream") for e in line.events
        )
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
    ]
    busiest = max(gpus, key=collections.Counter.total, default=collections.Counter())
    return {kind: time / calls / 1e6 for kind, time in busiest.most_common()}


def break_down(call: Callable[[], Any]) -> dict[str, float]:
    """Profiles a call. The result is empty if another profile is being taken, or if the profiler
    may not see the GPU."""
    options: Any = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        try:
            jax.profiler.start_trace(folder, profiler_options=options)
        except RuntimeError:
            return {}
        try:
            for _ in range(_CALLS):
                jax.block_until_ready(call())
        finally:
            jax.profiler.stop_trace()
        (file,) = Path(folder).rglob("*.xplane.pb")
        return read_profile(jax.profiler.ProfileData.from_file(str(file)), _CALLS)
