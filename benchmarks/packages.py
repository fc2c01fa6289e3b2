"""Runs `compare` on models from other people's packages: step times, and gradients."""

import argparse
import sys
from collections.abc import Callable

import jax

from jax_cudnn_conv._api.compare import compare

from .helpers.comparing import compare_all, prepared
from .helpers.report import parse_models
from .helpers.results import Row
from .networks.packages import PACKAGE_MODELS


def _prepare(name: str) -> Callable[[], Row]:
    return prepared(*PACKAGE_MODELS[name]("bfloat16"))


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
    return compare_all(_prepare, names, args)


if __name__ == "__main__":
    sys.exit(main())
