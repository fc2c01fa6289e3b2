"""Python runs this file at start-up in each process of a launched script. It must not import JAX,
nor the package around it, before the script does."""

import atexit
import importlib
import importlib.machinery
import importlib.util
import json
import os
import shutil
import sys
from typing import Any

_PACKAGE = "jax_cudnn_conv"


def _say(text: str) -> None:
    print(f"{_PACKAGE}: {text}", file=sys.stderr)


class _FollowJax:
    """A finder that imports our package right after JAX. The package then installs itself."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "jax":
            return None
        others = (f for f in sys.meta_path if f is not self)
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec and spec.loader:
            run_jax = spec.loader.exec_module

            def run_both(module: Any) -> None:
                run_jax(module)
                if _PACKAGE in sys.modules or importlib.util.find_spec(_PACKAGE):
                    importlib.import_module(_PACKAGE)
                else:
                    _say(f"it is not installed for {sys.executable}, so that runs as without it.")

            spec.loader.exec_module = run_both  # type: ignore[method-assign]
        return spec


def _tell_what_was_seen(pid: int, folder: str) -> None:
    """Warns if nothing was accelerated, by the notes that `watching.py` has left in any of the
    script's processes."""
    if pid != os.getpid() or not os.path.isdir(folder):
        return
    notes = os.listdir(folder)
    shutil.rmtree(folder, ignore_errors=True)
    if not notes:
        _say("the script compiled no convolution with JAX, so nothing was accelerated.")
    elif "cuda" not in notes:
        _say("no convolution ran on an NVIDIA GPU, so nothing was accelerated.")


def _run_the_hidden_file() -> None:
    """Python imports only the first `sitecustomize` on its path, and the user may have one."""
    here = os.path.dirname(__file__)
    later = sys.path[sys.path.index(here) + 1 :]
    sys.path.remove(here)
    spec = importlib.machinery.PathFinder.find_spec(__name__, later)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if _text := os.environ.get("JAX_CUDNN_CONV_LAUNCH"):
    _settings = json.loads(_text)
    atexit.register(_tell_what_was_seen, _settings["pid"], _settings["notes"])
    sys.meta_path.insert(0, _FollowJax())
    if "jax" in sys.modules:  # A .pth file has imported it.
        importlib.import_module(_PACKAGE)
_run_the_hidden_file()
