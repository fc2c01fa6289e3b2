"""Options that steer how convolutions run, for a block or for the process."""

import contextlib
import dataclasses
import numbers
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypedDict, Unpack

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import DTypeLike

from .jax_private import current_xla_metadata
from .library import set_default_cache_dir

OPTIONS_KEY = "jax_cudnn_conv_options"  # In an equation's metadata; see `marks.py`.
# From each way to write a value of `compute_dtype` to its full name.
COMPUTE_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float32", "fp32", "f32"), "float32"),
}
_ENGINE = re.compile(r"auto|cudnn|kernel|(fprop|dgrad|wgrad)/\S+")


def _default_cache_dir() -> str | None:
    if (chosen := os.environ.get("JAX_CUDNN_CONV_CACHE_DIR")) is not None:
        return os.path.abspath(os.path.expanduser(chosen)) if chosen else None
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(caches, "jax_cudnn_conv") if os.path.isabs(caches) else None


def _compute_dtype(dtype: Any) -> str | None:
    """Takes a dtype or its name. To ask for float32 is to ask for no change."""
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype)
    name = COMPUTE_DTYPES.get(name.strip().lower(), name)
    return None if name == "float32" else name


class OptionChanges(TypedDict, total=False):
    """The keywords of `options` and `set_options`."""

    autotune: bool
    engine: str
    workspace_limit: int | None
    fallback: Literal["allow", "error"]
    rewrites: bool
    fusion: bool
    deterministic: bool
    cache_dir: str | os.PathLike[str] | None
    norms: bool
    compute_dtype: DTypeLike | None


@dataclasses.dataclass(frozen=True)
class Options:
    autotune: bool = True
    engine: str = "auto"
    workspace_limit: int | None = None
    fallback: str = "allow"
    rewrites: bool = True
    fusion: bool = True
    deterministic: bool = False
    cache_dir: str | None = dataclasses.field(default_factory=_default_cache_dir)
    norms: bool = True
    compute_dtype: str | None = None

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
            "norms": (isinstance(self.norms, bool), "True or False"),
            "deterministic": (isinstance(self.deterministic, bool), "True or False"),
            "compute_dtype": (
                self.compute_dtype in (None, "bfloat16"),
                '"bfloat16" or None (float16 would need loss scaling)',
            ),
            "cache_dir": (
                self.cache_dir is None or (isinstance(self.cache_dir, str) and self.cache_dir),
                "a path, or None for no cache",
            ),
        }
        for name, (holds, expected) in rules.items():
            if not holds:
                raise ValueError(f"option {name} must be {expected}, got {getattr(self, name)!r}.")

    def updated(self, changes: Mapping[str, Any]) -> "Options":
        known = [field.name for field in dataclasses.fields(self)]
        if unknown := sorted(changes.keys() - known):
            raise TypeError(f"unknown option {unknown[0]!r}. The options are {', '.join(known)}.")
        changes = {k: v.item() if isinstance(v, np.generic) else v for k, v in changes.items()}
        if isinstance(path := changes.get("cache_dir"), str | os.PathLike) and path:
            changes = {**changes, "cache_dir": os.path.abspath(os.path.expanduser(path))}
        if (dtype := changes.get("compute_dtype")) is not None:
            changes = {**changes, "compute_dtype": _compute_dtype(dtype)}
        return dataclasses.replace(self, **changes)

    @property
    def for_program(self) -> "Options":
        """Leaves out the cache's path, so that every machine lowers the same program."""
        return dataclasses.replace(self, cache_dir=None)


# Part of jit's cache key, so a function that is already traced is traced again under new options.
_state = jax.make_user_context(Options())
set_default_cache_dir(_state.get_global().cache_dir)


def process_options() -> Options:
    """The options outside of any `with` block."""
    return _state.get_global()


def current_options() -> Options:
    return _state.value


@contextlib.contextmanager
def options(**changes: Unpack[OptionChanges]) -> Iterator[None]:
    """Changes options inside a `with` block, in this thread only.

    A convolution keeps the options under which it was traced, and so do its gradients.

    Args:
      autotune: Whether to time the engines on first use. If False, the most promising one runs.
      engine: "auto"; "cudnn" for cuDNN's engines only; "kernel" for our own kernels only, without
        rewrites, which is an error on layers that they do not cover; or a name that `explain`
        printed. A name starts with its pass and binds that pass only. It is good for the versions
        and the GPU that printed it.
      workspace_limit: The most bytes of scratch memory for one pass, or None to go by its size.
      fallback: What happens in a program for CUDA where this library would hand a convolution on to
        XLA: "error" raises, and "allow" does so. It cannot see one that never reaches the library,
        such as a call of lax outside `accelerate`. `explain` lists those too. A pass that XLA
        would only get for want of a gain runs on the handler under "error".
      rewrites: Whether patch embeddings, ragged channels and the like may run in another shape.
        That is faster, but may take copies.
      fusion: Whether the operations that follow a convolution may run in its kernel. If False,
        XLA runs them.
      norms: Whether kernels of ours run norms, the gradients of biases, and the pooling and
        padding beside them. If False, XLA does.
      deterministic: Whether to give the same bits in every process on one GPU model, and not
        only in every call. Engines are then chosen by rule instead of by timing.
      cache_dir: Where engine choices and compiled kernels are kept between processes, or None for
        nowhere. By default it is $JAX_CUDNN_CONV_CACHE_DIR, or jax_cudnn_conv in the user's cache.
      compute_dtype: "bfloat16" for mixed precision on the GPU. Accelerated float32 convolutions and
        matrix products then take bfloat16 operands, unless they name a higher `precision`, and
        large activations are kept in 16 bits. No argument or result changes its dtype.

    Example:
      >>> with options(autotune=False, fallback="error"):
      ...     pass
    """
    chosen = current_options().updated(changes)
    inherited = current_xla_metadata() or {}  # It may have the mark of `install`.
    with _state(chosen), set_xla_metadata(**inherited | {OPTIONS_KEY: chosen}):
        yield


def set_options(**changes: Unpack[OptionChanges]) -> None:
    """Changes the options (see `options`) for the process. Open `with` blocks keep their own."""
    _state.set_global(_state.get_global().updated(changes))
    set_default_cache_dir(_state.get_global().cache_dir)
