"""A line that says what is going on, for as long as it does."""

import contextlib
import shutil
import sys
from collections.abc import Iterator

_ERASE = "\r\033[K"


@contextlib.contextmanager
def progress(text: str) -> Iterator[None]:
    """Only on a terminal, so that a saved report holds none of it."""

    def show(line: str) -> None:
        if sys.stderr.isatty():
            width = shutil.get_terminal_size().columns - 1
            print(_ERASE + line[:width], end="", file=sys.stderr, flush=True)

    show(f"{text} ...")
    try:
        yield
    finally:
        show("")
