"""The self-test: drawn layers and norms on this GPU, and a report to paste."""

import collections
import dataclasses
import itertools
import math
import re
import time
from collections.abc import Iterator

from ..._api.explain.records import Convolution
from ..._runtime.options import options
from ..._runtime.progress import progress
from ..reports import print_machine
from .trial import Case, draw_case, run_case

_MOST_FAILURES = 10  # After a fault of the GPU, every later case fails too.


def _engine(entry: Convolution) -> str:
    if entry.engine is None:
        return "XLA"
    _, is_ours, settings = entry.engine.partition("/kernel_")
    # A depthwise kernel's name has no family, and starts with its vector's width.
    family = re.sub(r"^v\d+$", "depthwise", settings.split("_")[0])
    return f"our {family} kernels" if is_ours else "cuDNN"


@dataclasses.dataclass
class _Score:
    errors: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # By kind of case.
    engines: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    dropped: set[str] = dataclasses.field(default_factory=set)
    failures: list[str] = dataclasses.field(default_factory=list)

    @property
    def count(self) -> int:
        return sum(map(len, self.errors.values()))

    def add(self, seed: int, case: Case) -> None:
        try:
            error, worst, explanation = run_case(case, seed)
        except RuntimeError as failure:  # XLA's and the handler's are RuntimeErrors.
            error, fault = math.inf, str(failure).strip()
        else:
            fault = f"{worst} is off by {error:.2g} times its bound"
            fault += "".join(f"\n  {e.pass_}: {e.engine or 'XLA'}" for e in explanation)
            self.engines.update(_engine(e) for e in explanation if e.route != "zeros")
            self.dropped.update(
                f"seed {seed}, {refusal.engine}: {refusal.reason}"
                for entry in explanation
                for refusal in entry.left_out
                if "wrong result" in refusal.reason or "/kernel" in refusal.engine
            )
        self.errors.setdefault(case.kind, []).append(error)
        if error > 1:
            self.failures.append(f"FAILED: seed {seed}, {case}\n  {fault}")

    def lines(self) -> Iterator[str]:
        yield f"\n{'kind':12}{'cases':>7}{'failed':>8}{'largest error, of its bound':>30}"
        for kind, errors in sorted(self.errors.items()):
            yield f"{kind:12}{len(errors):7}{sum(e > 1 for e in errors):8}{max(errors):30.0%}"
        yield f"\n{'passes run by':24}{'count':>7}"
        yield from (f"{engine:24}{count:7}" for engine, count in self.engines.most_common())
        if self.dropped:
            yield "\nThe tuner left these engines out, and used others:"
            yield from (f"  {text}" for text in sorted(self.dropped))
        yield from (f"\n{failure}" for failure in self.failures)


def run(first_seed: int, minutes: float, cases: int | None) -> int:
    if not print_machine("so there is nothing to check"):
        return 1
    score, start, is_stopped = _Score(), time.monotonic(), False
    try:
        with options(cache_dir=None):  # It should neither trust the user's cache nor fill it.
            for seed in itertools.islice(itertools.count(first_seed), cases):
                seconds = time.monotonic() - start
                is_late = cases is None and score.count and seconds >= 60 * minutes
                if is_late or len(score.failures) == _MOST_FAILURES:
                    break
                with progress(f"{seconds:.0f} s, {len(score.failures)} failed, now at seed {seed}"):
                    score.add(seed, draw_case(seed))
    except KeyboardInterrupt:
        is_stopped = True
    print(*score.lines(), sep="\n")
    verdict = "FAILED" if score.failures else "STOPPED" if is_stopped else "PASSED"
    print(
        f"\n{verdict}: {score.count - len(score.failures)} of {score.count} cases agree with the "
        f"CPU, with all gradients ({time.monotonic() - start:.0f} s).\n"
        f"To repeat them: python -m jax_cudnn_conv check --seed {first_seed} --cases {score.count}"
    )
    return 0 if verdict == "PASSED" else 1
