"""Runs `compare` on the models of `benchmarks.models`: their values, times and memory."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import jax

from .helpers.comparing import compare_all, prepared
from .helpers.report import parse_models
from .helpers.results import Row
from .models import MODELS, inputs


def _prepare(name: str) -> Callable[[], Row]:
    model = MODELS[name]

    def apply(parameters: Any, x: jax.Array) -> jax.Array:
        y: jax.Array = model.apply("XLA", model.trains, parameters, x)
        return y if model.trains else jax.lax.stop_gradient(y)

    return prepared(apply, *inputs(model), trains=model.trains)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compared", description=__doc__)
    args, names = parse_models(parser, MODELS)
    return compare_all(_prepare, names, args)


if __name__ == "__main__":
    sys.exit(main())
