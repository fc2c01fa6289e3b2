"""Shows and clears the tuning cache."""

import collections
import os
import re
from pathlib import Path

from .._library import native

# Entries, and drafts that a killed process left, as ffi/disk/entry.cc names them.
_OUR_FILE = re.compile(r"[0-9a-f]{16}\.plan(\.\d+-\d+\.tmp)?")


def _amount(files: list[Path]) -> str:
    size = sum(file.lstat().st_size for file in files)
    return f"{len(files)} {'file' if len(files) == 1 else 'files'}, {size / 2**20:.1f} MiB"


def _describe(file: Path) -> tuple[str, str]:
    """A heading, and the entry's text under it."""
    if file.suffix != ".plan":
        return "Not usable", f"{file.name}: it is not complete"
    try:
        key, engine, trials = native().summarise_cache_file(os.fsencode(file))
    except RuntimeError as error:
        return "Not usable", f"{file.name}: {error}"
    # The key's parts, as in ffi/disk/location.cc.
    parts = key.split("; ")
    time = f"{trials[0][1]:.1f} us, the best of {len(trials)}" if trials else "not timed"
    return "; ".join(parts[-2:]), f"{parts[0]}\n    {engine}, {time}"


def _show(files: list[Path]) -> None:
    groups = collections.defaultdict(list)
    for heading, text in map(_describe, files):
        groups[heading].append(text)
    for heading, texts in sorted(groups.items()):
        print(f"\n{heading}", *sorted(texts), sep="\n  ")


def run(action: str, directory: str | None) -> int:
    if not directory:
        print("The tuning cache is switched off. Name a directory with --dir.")
        return 0
    path = Path(directory).expanduser()
    files = [f for f in path.iterdir() if _OUR_FILE.fullmatch(f.name)] if path.exists() else []
    amount = _amount(files)
    if action == "clear":
        for file in files:
            file.unlink(missing_ok=True)
        print(f"Removed {amount}, from {path}")
    else:
        print(f"{path}: {amount}")
        _show(files)
    return 0
