"""Looks for layers on which `accelerate` is slower than XLA, or gives other values."""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from jax_cudnn_conv._cli.check.drawn_layer import draw

from .helpers.duel import Duel
from .helpers.hard_cases import HARD_CASES, Contest, contest_of
from .helpers.report import print_header, print_row
from .helpers.results import Row
from .helpers.rounds import in_rounds

_LEAST_SPEED, _NEGLIGIBLE_US = 0.9, 3


def _cases(text: str) -> list[int | str]:
    if text == "hard":
        return [*HARD_CASES]
    if text in HARD_CASES:
        return [text]
    first, _, last = text.partition("-")
    try:
        return [*range(int(first), int(last or first) + 1)]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is no seed, range like 0-199, or: hard {' '.join(map(str, HARD_CASES))}"
        ) from None


def _duel(case: int | str) -> Callable[[], Row]:
    return Duel(_contest(case)).measure


def _contest(case: int | str) -> Contest:
    return HARD_CASES[case] if isinstance(case, str) else contest_of(draw(case))


def _speed(row: Row) -> float:
    return row["XLA"]["us"] / row["ours"]["us"]


def _is_slower(row: Row) -> bool:
    return _speed(row) < _LEAST_SPEED and row["ours"]["us"] > row["XLA"]["us"] + _NEGLIGIBLE_US


def _report(rows: Sequence[Row], worst: int) -> bool:
    failed = [row for row in rows if "failure" in row]
    for row in failed:
        print(f"{row['case']}, {_contest(row['case']).name}, failed: {row['failure']}\n")
    if not (rows := [row for row in rows if "failure" not in row]):
        return False
    print_header("Case", "Layer", "Speed", "XLA / ours, us", "XLA / ours, MiB", "Values differ by")
    for i, row in enumerate(sorted(rows, key=_speed)):
        if i < worst or _is_slower(row) or not row["agrees"]:
            pairs = (f"{row['XLA'][f]:.1f} / {row['ours'][f]:.1f}" for f in ("us", "mib"))
            print_row(
                str(row["case"]), row["name"], f"{_speed(row):.2f}", *pairs, f"{row['error']:.0e}"
            )
    slower, wrong = sum(map(_is_slower, rows)), sum(not row["agrees"] for row in rows)
    print(
        f"\n{len(rows)} layers on {', '.join(sorted({row['gpu'] for row in rows}))}: "
        f"{statistics.geometric_mean(map(_speed, rows)):.2f}x XLA in geometric mean. "
        f"{slower} are below {_LEAST_SPEED}x and over {_NEGLIGIBLE_US} us slower. "
        f"{wrong} differ in value."
    )
    return not (failed or slower or wrong)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drawn", description=__doc__)
    parser.add_argument(
        "cases", nargs="*", type=_cases, help="seeds, ranges such as 0-199, or hard"
    )
    parser.add_argument("--log", type=Path, help="keeps a line of JSON for each case, and resumes")
    parser.add_argument("--jobs", type=int, default=1, help="processes that tune side by side")
    parser.add_argument("--worst", type=int, default=10, help="how many layers to print")
    args = parser.parse_args()
    lines = args.log.read_text().splitlines() if args.log and args.log.exists() else []
    rows = {row["case"]: row for row in map(json.loads, lines)}
    wanted = dict.fromkeys([case for cases in args.cases for case in cases] or rows)
    if not wanted or args.jobs < 1:
        parser.error("give some cases, or a log that has some, and at least one job")
    if missing := [case for case in wanted if case not in rows]:
        with open(args.log or os.devnull, "a") as log:
            for row in in_rounds(_duel, missing, args.jobs):
                rows[row["case"]] = row
                print(json.dumps(row), file=log, flush=True)
    return 0 if _report([rows[case] for case in wanted], args.worst) else 1


if __name__ == "__main__":
    sys.exit(main())
