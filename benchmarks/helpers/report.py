"""What the benchmarks share on the command line: choosing cases, and Markdown tables."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .workload import WORKLOADS, Layer, load_layers


def parse_layers(
    parser: argparse.ArgumentParser, default: Sequence[str] = ()
) -> tuple[argparse.Namespace, list[Layer]]:
    """Adds the arguments that choose layers, and parses the command line."""
    add = parser.add_argument
    usual = ", ".join(default) or "every layer"
    add("patterns", nargs="*", help=f"families, layer names or globs (default: {usual})")
    add("--workloads", type=Path, default=WORKLOADS, help="a file of layers")
    args = parser.parse_args()
    try:
        return args, load_layers(args.workloads, args.patterns or default)
    except (OSError, ValueError) as error:
        parser.error(str(error))


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))
