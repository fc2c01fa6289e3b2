"""A line that says what is going on, for as long as it does. Logs get none of it."""

import _thread
import contextlib
import functools
import sys
import time
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from .library import native

_TICK_SECONDS, _QUIET_SECONDS = 0.1, 3.0
_PAUSE_SECONDS = 2.0  # After so long without tuning, the count starts again.

_steps: list[Any] = []  # The lines that `progress` is showing.


def _is_watched() -> bool:
    """Whether stderr is a terminal or a notebook's cell."""
    is_cell = type(sys.stderr).__module__.startswith("ipykernel")
    return is_cell or (sys.stderr is not None and sys.stderr.isatty())


def _line(text: str) -> Any:
    """tqdm keeps it clear of the user's own bars, and obeys TQDM_DISABLE."""
    silence: dict[str, Any] = {} if _is_watched() else {"disable": True}
    return tqdm(desc=text, bar_format="{desc}{postfix} ...", leave=False, **silence)


@contextlib.contextmanager
def progress(text: str) -> Iterator[None]:
    with _line(text) as line:
        _steps.append(line)
        try:
            yield
        finally:
            _steps.remove(line)


class TuningDisplay:
    """Counts the passes of a spell of tuning, once that has taken a few seconds."""

    def __init__(self) -> None:
        self._start = self._last = -_PAUSE_SECONDS
        self._tuned_before = self._most_waiting = 0
        self._own_line: Any = None

    def update(self, now: float, tuned: int, waiting: int) -> None:
        if waiting:
            if now - self._last >= _PAUSE_SECONDS:
                self._start, self._tuned_before, self._most_waiting = now, tuned, 0
            self._last, self._most_waiting = now, max(waiting, self._most_waiting)
        # The line goes before a program's last pass, as its caller may print right after that.
        is_ending = waiting < min(self._most_waiting, 2)
        done, text = tuned - self._tuned_before, ""
        if waiting and not is_ending and now - self._start >= _QUIET_SECONDS:
            text = f"tuning pass {done + 1} of {done + waiting}, {now - self._start:.0f} s"
        self._show(text)

    def _show(self, text: str) -> None:
        if self._own_line is not None and not text:
            self._own_line.close()
            self._own_line = None
        elif self._own_line is None and text and not _steps:
            self._own_line = _line("jax_cudnn_conv")
        for line in _steps[-1:] if self._own_line is None else [self._own_line]:
            if not line.disable and (line.postfix or "") != text:
                line.set_postfix_str(text)


def _watch() -> None:
    display = TuningDisplay()
    while True:
        time.sleep(_TICK_SECONDS)
        display.update(time.monotonic(), *native().tuning_progress())


@functools.cache
def show_tuning() -> None:
    """Shows the tuner's progress from now on. The tuner runs on XLA's threads, which cannot print
    in a notebook."""
    if _is_watched():
        # Some notebooks would send a `threading.Thread`'s output to the cell that started it.
        _thread.start_new_thread(_watch, ())
