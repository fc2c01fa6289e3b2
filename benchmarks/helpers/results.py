"""A benchmark's results: a JSON list with one row for each layer or model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

DATA = Path(__file__).parents[1] / "data"
PUBLISHED = DATA / "published.json"

Row = dict[str, Any]


def save(rows: Sequence[Row], path: Path) -> None:
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


def load(path: Path = PUBLISHED) -> list[Row]:
    return json.loads(path.read_text())


def update(row: Row, path: Path) -> None:
    """Puts it in the place of the file's row of that name, so that a run can be made in parts."""
    rows = {old["name"]: old for old in (load(path) if path.exists() else [])}
    save([*(rows | {row["name"]: row}).values()], path)


def speedup(row: Row, peer: str) -> float:
    """With the three passes summed."""
    return sum(row[peer]["us"]) / sum(row["ours"]["us"])


def over_floor(row: Row, contender: str) -> float:
    return sum(row[contender]["us"]) / (3 * row["floor"])
