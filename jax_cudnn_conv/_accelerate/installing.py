"""Puts the whole process under the mark, and takes a block out from under it."""

import contextlib
from collections.abc import Iterator
from typing import Any, Unpack

from .._runtime.marks import Mark, mark_the_process, marked
from .._runtime.options import OptionChanges, process_options, set_options

_replaced: dict[str, Any] = {}  # The options that `install` has changed, with their old values.


def install(**changes: Unpack[OptionChanges]) -> None:
    """Accelerates every convolution from now on, in all threads, as if under `accelerate`.

    Functions that were jitted before are compiled again when they are next called. It starts no
    backend, and may be called again. Its keywords are those of `set_options`. A program without a
    convolution stays as it is, and so does one that is exported.

    Example:
      >>> x, w = jnp.ones((2, 16, 8, 8)), jnp.ones((32, 16, 3, 3))
      >>> install()
      >>> [conv.pass_ for conv in explain(jax.lax.conv, x, w, (1, 1), "SAME")]
      ['fprop']
      >>> uninstall()
    """
    before = process_options()
    set_options(**changes)
    for name in changes:
        _replaced.setdefault(name, getattr(before, name))
    mark_the_process(True)


def uninstall() -> None:
    """Undoes every call of `install`, its options included. What `accelerate` wraps stays fast."""
    mark_the_process(False)
    set_options(**_replaced)
    _replaced.clear()


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Leaves a `with` block or a decorated function to XLA, and its gradients too.

    It holds against an `install` or an `accelerate` around it, but not against one of this
    library's own functions inside it.

    Example:
      >>> @disabled()
      ... def model(x, w):
      ...     return jax.lax.conv(x, w, (1, 1), "SAME")
      >>> x, w = jnp.ones((2, 16, 8, 8)), jnp.ones((32, 16, 3, 3))
      >>> [conv.pass_ for conv in explain(accelerate(model), x, w)]
      ['lax']
    """
    with marked(Mark.DISABLED):
        yield
