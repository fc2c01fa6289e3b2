"""`compare`: what `accelerate` does to the speed, the memory and the values of a function."""

from collections.abc import Callable
from typing import Any

from ..._accelerate import accelerate
from ..._runtime.library import is_cuda
from ..._runtime.marks import unmarked
from ..._runtime.progress import progress
from ..explain import explain
from ..tracing import device_of
from .breakdown import break_down
from .differences import Difference
from .measuring import Step, milliseconds, prepare
from .report import Comparison, Measured, Trial
from .subject import Program, Subject
from .values import judge_values


def _trial(plain: Step, fast: Step, differences: tuple[Difference, ...]) -> Trial:
    plain_time, fast_time = milliseconds(plain.call, fast.call)
    return Trial(
        Measured(plain_time, plain.first_call_seconds, plain.bytes),
        Measured(fast_time, fast.first_call_seconds, fast.bytes),
        differences,
    )


def _prepare_both(subject: Subject, program: Program) -> tuple[Step, Step]:
    # Ours is first, so that it gains nothing from what XLA has tuned.
    with progress(f"compare, {program.name}: the first call through accelerate"):
        fast = prepare(program.around(accelerate(subject.function)), program.arguments)
    with progress(f"compare, {program.name}: the first plain call, for which XLA tunes"):
        return prepare(program.around(subject.function), program.arguments), fast


def prepare_comparison(
    fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[], Comparison]:
    """Compiles, tunes and judges the values. What it returns needs an idle GPU, and times."""
    with unmarked():  # The plain run must be plain, even after `install`.
        device, subject = device_of((args, kwargs)), Subject(fn, args, kwargs)
        fullest = subject.programs[0]
        steps = {program.name: _prepare_both(subject, program) for program in subject.programs}
        differences, notes = judge_values(subject, steps)
        explanation = explain(fullest.around(accelerate(subject.function)), *fullest.arguments)

    def measure() -> Comparison:
        with progress("compare: timing"):
            trials = {name: _trial(*steps[name], differences[name]) for name in steps}
            shares = [break_down(s.call) if is_cuda(device) else {} for s in steps[fullest.name]]
        return Comparison(
            device=device.device_kind, on_gpu=is_cuda(device), forward=trials["forward"],
            with_gradients=trials.get("with gradients"), parameters=subject.parameters,
            plain_breakdown=shares[0], breakdown=shares[1], explanation=explanation,
            notes=(*subject.notes, *notes), compute_dtype=subject.compute_dtype,
        )  # fmt: skip

    return measure


def compare(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Comparison:
    """Runs `fn(*args, **kwargs)` plain and through `accelerate`, and tells which to use.

    Both ways run under `jit`, with gradients and without. The report has their step times, first
    calls and memory, their differences from a run in float32, and where the time goes. It prints
    as a summary, and its `details()` have the rest. Options, such as `compute_dtype`, hold for the
    accelerated way alone.

    Give it the model or the loss as it is, without `accelerate`. Gradients are taken for the
    parameters: the arrays that `fn` holds if it is a model, or else those of the first argument
    that is a container, or else all arrays. Like `explain`, it takes flags, models and
    `jax.ShapeDtypeStruct`s, which get random values, and it changes nothing that it is given.

    Example:
      >>> def model(params, x):
      ...     return jax.nn.relu(jax.lax.conv(x, params["w"], (1, 1), "SAME"))
      >>> report = compare(model, {"w": jnp.ones((32, 16, 3, 3))}, jnp.ones((2, 16, 8, 8)))
      >>> report.agrees, report.parameters
      (True, 'args[0]')
    """
    if not callable(fn):
        raise TypeError(
            f"compare: expected a function or a callable model, got {type(fn).__name__}. "
            f"For a model with an `apply` method, pass that."
        )
    return prepare_comparison(fn, args, kwargs)()
