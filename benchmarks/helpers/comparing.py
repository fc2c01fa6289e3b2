"""Runs `compare` on many models, prints its reports and records their figures."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax_cudnn_conv._api.compare import prepare_comparison
from jax_cudnn_conv._api.compare.report import Comparison

from . import results
from .results import Row
from .rounds import Prepare, in_rounds


def _record(report: Comparison, trains: bool) -> Row:
    """With the keys of `benchmarks.models`, and how long each kind of kernel keeps the GPU busy."""
    row: Row = {"text": repr(report), "agrees": report.agrees, "XLA": {}, "accelerate": {}}
    for kind in ["inference"] + ["training"] * trains:
        if (trial := report.forward if kind == "inference" else report.with_gradients) is None:
            raise ValueError(f"it ran without gradients: {report.notes}")
        for way, measured in (("XLA", trial.plain), ("accelerate", trial.accelerated)):
            row[way] |= {f"{kind}_ms": measured.milliseconds, f"{kind}_mib": measured.bytes / 2**20}
        row["differences"] = [dataclasses.asdict(d) for d in trial.differences if not d.name]
    first = report.with_gradients or report.forward  # That is the one that tunes.
    row["XLA"] |= {
        "first_call_s": first.plain.first_call_seconds,
        "busy_ms": report.plain_breakdown,
    }
    row["accelerate"] |= {
        "first_call_s": first.accelerated.first_call_seconds,
        "busy_ms": report.breakdown,
    }
    return row


def prepared(function: Any, *arguments: Any, trains: bool = True) -> Callable[[], Row]:
    measure = prepare_comparison(function, arguments, {})
    return lambda: _record(measure(), trains)


def compare_all(prepare: Prepare, names: Sequence[str], args: argparse.Namespace) -> int:
    """Returns the exit status."""
    right, records = True, []
    for row in in_rounds(prepare, names, args.jobs):
        name = row.pop("case")
        print(f"## {name}\n\n{row.get('failure') or row.pop('text')}\n", flush=True)
        right &= row.get("agrees", False)
        if args.json and "failure" not in row:
            records.append({"name": name, "device": row.pop("gpu")} | row)
            results.save(records, args.json)
    return 0 if right else 1
