"""Runs a script with every convolution accelerated.

JAX reads its environment variables when it is imported, and a script may set them first. So the
launcher, which has imported JAX, replaces itself with a new Python. That one finds
`startup/sitecustomize.py` on its path, which imports this package as soon as the script has
imported JAX. Workers inherit the path, and so do the same.
"""

import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from .._accelerate.installing import install
from .watching import Watcher

_VARIABLE = "JAX_CUDNN_CONV_LAUNCH"  # `sitecustomize.py` reads it too.


def launch(command: Sequence[str], changes: Mapping[str, Any], reports: bool) -> NoReturn:
    """`command` is what would follow `python`, and `changes` are to the options."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise RuntimeError("under -E, -I or -S, Python would not load the launcher's start-up file")
    # As it was when this process began, since importing JAX has added to `os.environ`.
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    environment = dict(entry.split("=", 1) for entry in entries if "=" in entry[1:])
    paths = (str(Path(__file__).with_name("startup")), environment.get("PYTHONPATH"))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    notes = tempfile.mkdtemp(prefix="jax_cudnn_conv_")
    settings = {"options": changes, "reports": reports, "pid": os.getpid(), "notes": notes}
    environment[_VARIABLE] = json.dumps(settings)
    os.execve(sys.executable, [sys.executable, *_interpreter_flags(), *command], environment)


def _interpreter_flags() -> list[str]:
    """The flags before this process's `-m`, which may be joined to them, as in `-um`."""
    *flags, module = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if module.startswith("-"):
        flags.append(module.removesuffix("jax_cudnn_conv"))
    last = flags.pop().removesuffix("m")
    return flags if last == "-" else [*flags, last]


def join_the_launch() -> None:
    """Calls `install` if the launcher has started this process, or one that started it."""
    if _VARIABLE in os.environ:
        settings = json.loads(os.environ[_VARIABLE])
        install(**settings["options"])
        is_worker = settings["pid"] != os.getpid()
        Watcher(Path(settings["notes"]), settings["reports"], is_worker).start()
