"""A benchmark's results: a JSON list with one row for each layer or model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

PUBLISHED = Path(__file__).parents[1] / "data/published.json"

Row = dict[str, Any]


def save(rows: Sequence[Row], path: Path) -> None:
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


def load(path: Path = PUBLISHED) -> list[Row]:
    return json.loads(path.read_text())


def speedup(row: Row, peer: str) -> float:
    """With the three passes summed."""
    return sum(row[peer]["us"]) / sum(row["ours"]["us"])


def over_floor(row: Row, contender: str) -> float:
    return sum(row[contender]["us"]) / (3 * row["floor"])
