"""Runs both ways beside float32, and several times if they seem to differ by more than rounding."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..._runtime.progress import progress
from .differences import Difference, Gaps, Label, unit_of_rounding
from .measuring import Step
from .subject import Subject
from .widening import widened

# An array's error can hang on one or two roundings, as for the queries and keys of an untrained
# attention layer. Then either way is three times as far off as the other in about one run of ten.
_RUNS_IN_DOUBT = 8


def _untuned(
    subject: Subject, run: Callable[..., list[jax.Array]]
) -> Callable[[Sequence[Any]], dict[Label, np.ndarray]]:
    # It runs only a few times, and XLA would take longer to tune it than all the rest.
    jitted = jax.jit(run, compiler_options={"xla_gpu_autotune_level": 0})
    labels = subject.programs[0].labels
    return lambda xs: dict(zip(labels, jax.device_get(jitted(*xs)), strict=True))


def judge_values(
    subject: Subject, steps: Mapping[str, tuple[Step, Step]]
) -> tuple[dict[str, tuple[Difference, ...]], list[str]]:
    """Runs each program's plain and accelerated step. Returns its differences, and notes.

    In mixed precision, the plain run does not show what rounding explains. The yardstick is then
    one more run under XLA, whose products round their operands and results to that dtype.
    """
    compute_dtype = subject.compute_dtype
    fullest = subject.programs[0].around(subject.function)
    arguments, unit = subject.programs[0].arguments, unit_of_rounding(subject.jaxpr, compute_dtype)
    gaps = {program.name: Gaps(program.labels, unit) for program in subject.programs}
    shown = {program.name: Gaps(program.labels, unit) for program in subject.programs}
    reference = _untuned(subject, lambda *xs: widened(fullest)(*subject.nudged(xs)))
    yardstick = _untuned(subject, widened(fullest, compute_dtype)) if compute_dtype else None

    def add_run(arguments: Sequence[Any], precise: Mapping[Label, np.ndarray]) -> None:
        rounded = yardstick(arguments) if yardstick and precise else {}
        for program in subject.programs:
            own = arguments[: len(program.arguments)]
            # On the host, to leave the device's memory to the next program.
            plain, fast = (jax.device_get(step.compiled(*own)) for step in steps[program.name])
            if rounded:
                shown[program.name].add(plain, fast, precise)
                plain = [rounded[label] for label in program.labels]
            gaps[program.name].add(plain, fast, precise)

    def add_perturbed_runs(count: int, data_share: float) -> None:
        for _ in range(count):
            perturbed = subject.perturbed(arguments, 2 * unit, data_share)
            add_run(perturbed, reference(perturbed))

    notes = []
    try:
        with progress("compare: the reference in float32"):
            precise = reference(arguments)
    except Exception as error:  # It needs twice the memory, and a foreign kernel may refuse.
        notes.append(f"There is no run in float32: {str(error).strip().partition(chr(10))[0]}")
        precise = {}
    with progress("compare: the values"):
        add_run(arguments, precise)
        if any(own.is_in_doubt for own in gaps.values()):
            add_perturbed_runs(_RUNS_IN_DOUBT - 1, 0)
            notes.append(
                f"One run looked too far off, so the differences are pooled over {_RUNS_IN_DOUBT} "
                f"runs, whose parameters are a rounding apart."
            )
        # After a norm of a constant input, say, a gradient is nothing but rounding errors.
        if sum(own.restart_noise() for own in gaps.values()):
            add_perturbed_runs(_RUNS_IN_DOUBT, 1)
            notes.append(
                "On this input some arrays are all rounding noise, under plain XLA too. They were "
                "judged on inputs whose every number is scaled by its own factor from 0 to 2."
            )
    judged = {name: pooled.differences() for name, pooled in gaps.items()}
    if yardstick and precise:
        judged = {name: _with_figures(judged[name], shown[name].differences()) for name in judged}
    return judged, notes


def _with_figures(
    judged: Sequence[Difference], shown: Sequence[Difference]
) -> tuple[Difference, ...]:
    """The flaws that the yardstick has shown, with the figures of the real plain run."""
    figures = {(d.kind, d.name): d for d in shown}
    return tuple(dataclasses.replace(figures[d.kind, d.name], flaw=d.flaw) for d in judged)
