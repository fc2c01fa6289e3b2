"""Runs `compare` on models from other people's packages: step times, and gradients."""

import argparse
import dataclasses
import sys
from collections.abc import Callable

import jax

from jax_cudnn_conv._api.compare import compare, prepare_comparison
from jax_cudnn_conv._api.compare.report import Comparison

from .helpers import results
from .helpers.report import parse_models
from .helpers.results import Row
from .helpers.rounds import in_rounds
from .networks.packages import PACKAGE_MODELS


def _record(report: Comparison) -> Row:
    """With the keys of `benchmarks.models`."""
    row: Row = {"text": repr(report), "agrees": report.agrees, "XLA": {}, "accelerate": {}}
    for kind, trial in (("training", report.with_gradients), ("inference", report.forward)):
        if trial is None:
            raise ValueError(f"it ran without gradients: {report.notes}")
        for way, measured in (("XLA", trial.plain), ("accelerate", trial.accelerated)):
            row[way] |= {f"{kind}_ms": measured.milliseconds, f"{kind}_mib": measured.bytes / 2**20}
        row.setdefault(
            "differences", [dataclasses.asdict(d) for d in trial.differences if not d.name]
        )
    return row


def _prepare(name: str) -> Callable[[], Row]:
    function, *arguments = PACKAGE_MODELS[name]("bfloat16")
    measure = prepare_comparison(function, tuple(arguments), {})
    return lambda: _record(measure())


def _agrees_in_float32(name: str) -> bool:
    """In 16 bits, rounding alone can move a deep model's gradients by their whole norm."""
    function, *arguments = PACKAGE_MODELS[name]("float32")
    two_examples = [
        a.update(shape=(2, *a.shape[1:])) if isinstance(a, jax.ShapeDtypeStruct) else a
        for a in arguments
    ]
    with jax.default_matmul_precision("highest"):
        report = compare(function, *two_examples)
    print(f"## {name}\n\n{report}\n", flush=True)
    return report.agrees


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.packages", description=__doc__)
    parser.add_argument("--float32", action="store_true", help="check values only; needs no GPU")
    args, names = parse_models(parser, PACKAGE_MODELS)
    if args.float32:
        return 0 if all(list(map(_agrees_in_float32, names))) else 1

    right, records = True, []
    for row in in_rounds(_prepare, names, args.jobs):
        name = row.pop("case")
        print(f"## {name}\n\n{row.get('failure') or row.pop('text')}\n", flush=True)
        right &= row.get("agrees", False)
        if args.json and "failure" not in row:
            records.append({"name": name, "device": row.pop("gpu")} | row)
            results.save(records, args.json)
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
