"""Options that steer how convolutions run, for a block or for the process."""

import contextlib
import dataclasses
import numbers
import re
from collections.abc import Iterator
from typing import Any

import jax

_ENGINE = re.compile(r"auto|cudnn|kernel|(fprop|dgrad|wgrad)/\S+")


@dataclasses.dataclass(frozen=True)
class Options:
    autotune: bool = True
    engine: str = "auto"
    workspace_limit: int | None = None
    fallback: str = "allow"
    rewrites: bool = True
    fusion: bool = True

    def __post_init__(self) -> None:
        limit = self.workspace_limit
        is_count = isinstance(limit, numbers.Integral) and not isinstance(limit, bool)
        rules = {
            "autotune": (isinstance(self.autotune, bool), "True or False"),
            "engine": (
                isinstance(self.engine, str) and _ENGINE.fullmatch(self.engine),
                '"auto", "cudnn", "kernel" or a name that explain() printed, such as "fprop/eng0"',
            ),
            "workspace_limit": (limit is None or (is_count and limit >= 0), "None or a byte count"),
            "fallback": (self.fallback in ("allow", "error"), '"allow" or "error"'),
            "rewrites": (isinstance(self.rewrites, bool), "True or False"),
            "fusion": (isinstance(self.fusion, bool), "True or False"),
        }
        for name, (holds, expected) in rules.items():
            if not holds:
                raise ValueError(f"option {name} must be {expected}, got {getattr(self, name)!r}.")

    def updated(self, changes: dict[str, Any]) -> "Options":
        known = [field.name for field in dataclasses.fields(self)]
        if unknown := sorted(changes.keys() - known):
            raise TypeError(f"unknown option {unknown[0]!r}. The options are {', '.join(known)}.")
        return dataclasses.replace(self, **changes)


# Part of jit's cache key, so a function that is already traced is traced again under new options.
_state = jax.make_user_context(Options())


def current_options() -> Options:
    return _state.value


@contextlib.contextmanager
def options(**changes: Any) -> Iterator[None]:
    """Changes options inside a `with` block, in this thread only.

    A convolution keeps the options under which it was traced, and so do its gradients.

    Args:
      autotune: Whether to time the engines on first use. If False, the most promising one runs.
      engine: "auto"; "cudnn" for cuDNN's engines only; "kernel" for our own kernels only, without
        rewrites, which is an error on layers that they do not cover; or a name that `explain`
        printed. A name starts with its pass and binds that pass only. It is good for the versions
        and the GPU that printed it.
      workspace_limit: The most bytes of scratch memory for one pass, or None to go by its size.
      fallback: "error" raises where a program for CUDA would use XLA's own convolution, and
        "allow" uses it. Other platforms ignore this.
      rewrites: Whether thin layers, narrow groups and the like may run in another shape. That is
        faster, but can carry a NaN or an infinity to neighbours within one example.
      fusion: Whether a bias, a residual and an activation may run in the convolution's kernel. If
        False, XLA applies them.

    Example:
      >>> with options(autotune=False, fallback="error"):
      ...     pass
    """
    with _state(current_options().updated(changes)):
        yield


def set_options(**changes: Any) -> None:
    """Changes the options (see `options`) for the process. Open `with` blocks keep their own."""
    _state.set_global(_state.get_global().updated(changes))
