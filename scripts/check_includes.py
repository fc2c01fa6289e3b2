"""Fails if a file in ffi/ includes one from a folder above its own, or from a rival's."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

_FOLDER = Path(__file__).parent.parent / "ffi"
# From the bottom up. Any other folder is an operation, and lies between the last two.
_LAYERS = ("base", "cuda", "jit", "runtime", "region", "", "python")


def _level(path: Path) -> int:
    return _LAYERS.index(path.parts[0] if path.parts[0] in _LAYERS else "")


def _family(path: Path) -> Path | None:
    """An operation's subfolder. Its tiling/ is for all of them."""
    is_family = path.parts[0] not in _LAYERS and len(path.parts) > 2 and path.parts[1] != "tiling"
    return Path(*path.parts[:2]) if is_family else None


def _is_allowed(file: Path, included: Path) -> bool:
    if file.parts[0] != included.parts[0]:
        return _level(included) < _level(file)
    return None in (_family(file), _family(included)) or _family(file) == _family(included)


def find_faults(root: Path) -> Iterator[str]:
    for path in sorted(path for path in root.rglob("*") if path.is_file()):
        file = path.relative_to(root)
        if len(file.parts) == 1:
            yield f"{file} lies in no folder"
        for name in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE):
            if (root / name).exists() and not _is_allowed(file, Path(name)):
                yield f"{file} must not include {name}"


if __name__ == "__main__":
    sys.exit("\n".join(find_faults(_FOLDER)) or None)
