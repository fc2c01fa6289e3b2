"""Runs notebooks from top to bottom, and fails if a cell does."""

import argparse
import re
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

_FOLDER = Path(__file__).parent.parent / "notebooks"
_CELL_SECONDS = 900


def _is_progress(output: nbformat.NotebookNode) -> bool:
    """The library's progress line leaves blanks, or itself if the cell ends before it clears."""
    return bool(re.fullmatch(r"\s*(jax_cudnn_conv, tuning .* \.\.\.)?\s*", output.get("text", "-")))


def _run(path: Path, save: bool) -> bool:
    print(f"Running {path.name}", flush=True)
    notebook = nbformat.read(path, as_version=4)
    # Unlike `jupyter execute`, this stores only a progress bar's last state, and no time stamps.
    client = NotebookClient(
        notebook, timeout=_CELL_SECONDS, coalesce_streams=True, record_timing=False
    )
    try:
        client.execute(cwd=path.parent)
    except CellExecutionError as error:
        print(error, file=sys.stderr)
        return False
    if save:
        for cell in notebook.cells:
            if "outputs" in cell:
                cell.outputs = [output for output in cell.outputs if not _is_progress(output)]
        nbformat.write(notebook, path)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="(default: all)")
    parser.add_argument("--save", action="store_true", help="keep the new outputs")
    args = parser.parse_args()
    passed = [_run(path, args.save) for path in args.notebooks or sorted(_FOLDER.glob("*.ipynb"))]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
