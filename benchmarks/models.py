"""Runs `compare` on whole models: their values, times, first calls and memory, beside XLA's."""

import argparse
import dataclasses
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_conv import options
from jax_cudnn_conv._api.compare import prepare_comparison
from jax_cudnn_conv._api.compare.measuring import milliseconds
from jax_cudnn_conv._api.compare.report import Comparison
from jax_cudnn_conv._api.compare.subject import Subject

from .helpers import results
from .helpers.results import CONV_FUSION, MIXED, Row
from .helpers.rounds import in_rounds
from .networks.equinox_models import EQUINOX_MODELS
from .networks.generative import GENERATIVE_MODELS
from .networks.linen_models import LINEN_MODELS
from .networks.normalised import NORMALISED_MODELS
from .networks.packages import PACKAGE_MODELS
from .networks.shipped import SHIPPED_MODELS

MODELS: dict[str, Any] = {
    **LINEN_MODELS,
    **EQUINOX_MODELS,
    **NORMALISED_MODELS,
    **GENERATIVE_MODELS,
    **SHIPPED_MODELS,
}
_ALSO_MIXED = ("resnet50_f32", "diffusion_unet_f32", "diffusers_unet")


def inputs(model: Any) -> tuple[Any, jax.Array]:
    """Draws them on the host, since a model's own initialisation would tune its layers."""
    rng = np.random.default_rng(0)

    def draw(path: Any, leaf: Any) -> np.ndarray:
        name, noise = jax.tree_util.keystr(path[-1:]), rng.standard_normal(leaf.shape, np.float32)
        if "kernel" in name or "weight" in name:
            outputs = leaf.shape[-1 if "kernel" in name else 0]
            return noise / np.float32(math.sqrt(noise.size / outputs))
        return 0.1 * noise + np.float32("scale" in name or "var" in name)

    x = rng.standard_normal(model.input_shape, np.float32).astype(model.dtype)
    return jax.device_put((jax.tree.map_with_path(draw, model.parameters()), x))


def _call(name: str) -> tuple[Callable[..., Any], tuple[Any, ...], Row]:
    """The function, its arguments, and what the model's row says of it."""
    if name in PACKAGE_MODELS:
        build, dtype = PACKAGE_MODELS[name]
        function, *arguments = build(dtype)
        return function, tuple(arguments), {"dtype": dtype, "is_published": True}
    model = MODELS[name]

    def apply(parameters: Any, x: jax.Array) -> jax.Array:
        y: jax.Array = model.apply(model.trains, parameters, x)
        return y if model.trains else jax.lax.stop_gradient(y)

    about = {"dtype": jnp.dtype(model.dtype).name, "is_published": name in SHIPPED_MODELS}
    return apply, inputs(model), about


def _trains(name: str) -> bool:
    return name in PACKAGE_MODELS or bool(MODELS[name].trains)


def _figures(report: Comparison, trains: bool) -> tuple[Row, Row]:
    """XLA's and ours. The first call and the profile are of the run that `compare` starts with."""
    if trains and report.with_gradients is None:
        raise ValueError(f"it ran without gradients: {report.notes}")
    first = report.with_gradients or report.forward
    trials = {"inference": report.forward} | ({"training": first} if trains else {})
    plain: Row = {"first_call_s": first.plain.first_call_seconds, "busy_ms": report.plain_breakdown}
    ours: Row = {"first_call_s": first.accelerated.first_call_seconds, "busy_ms": report.breakdown}
    for kind, trial in trials.items():
        for row, measured in ((plain, trial.plain), (ours, trial.accelerated)):
            row |= {f"{kind}_ms": measured.milliseconds, f"{kind}_mib": measured.bytes / 2**20}
    ours["agrees"] = report.agrees
    ours["differences"] = [dataclasses.asdict(d) for d in first.differences if not d.name]
    return plain, ours


def _prepare(name: str) -> Callable[[], Row]:
    function, arguments, about = _call(name)
    ways = {"accelerate": prepare_comparison(function, arguments, {})}
    if name in _ALSO_MIXED:
        with options(compute_dtype="bfloat16"):
            ways[MIXED] = prepare_comparison(function, arguments, {})

    def measure() -> Row:
        row = about | {"text": ""}
        for way, compare in ways.items():
            plain, row[way] = _figures(report := compare(), _trains(name))
            row.setdefault("XLA", plain)
            row["text"] += f"{report.details()!r}\n\n"
        return row

    return measure


def _prepare_conv_fusion(name: str) -> Callable[[], Row]:
    """The program that `compare` starts with, under plain XLA with that flag."""
    function, arguments, _ = _call(name)
    subject = Subject(function, arguments, {})
    program, flag = subject.programs[0], {"xla_gpu_experimental_enable_conv_fusion": True}
    step = partial(
        jax.jit(program.around(subject.function), compiler_options=flag), *program.arguments
    )
    try:
        jax.block_until_ready(step())
    except jax.errors.JaxRuntimeError as error:  # The flag is experimental, so this is a finding.
        text = f"{error}\n"
        return lambda: {CONV_FUSION: {"error": text.partition("\n")[0]}, "text": text}

    def measure() -> Row:
        kind = "training" if _trains(name) else "inference"
        figures = {f"{kind}_ms": milliseconds(step)[0]}
        return {CONV_FUSION: figures, "text": f"{figures}\n"}

    return measure


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add, known = parser.add_argument, [*MODELS, *PACKAGE_MODELS]
    add("models", nargs="*", help=f"of {', '.join(known)} (default: all)")
    add("--jobs", type=int, default=1, help="processes that tune side by side, and so for longer")
    add("--json", type=Path, help="also write the figures here, in the place of those models' old")
    add("--conv-fusion", action="store_true", help="time XLA with that flag instead, and add it")
    args = parser.parse_args()
    if unknown := {*args.models} - {*known}:
        parser.error(f"there is no model {unknown.pop()!r}")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")

    old = results.by_name(args.json) if args.json else {}
    names, is_right = [*dict.fromkeys(args.models or known)], True
    for row in in_rounds(_prepare_conv_fusion if args.conv_fusion else _prepare, names, args.jobs):
        name = row.pop("case")
        print(f"## {name}\n\n{row.get('failure') or row.pop('text')}\n", flush=True)
        ours = (row[way] for way in ("accelerate", MIXED) if way in row)
        is_right &= "failure" not in row and all(way["agrees"] for way in ours)
        if args.json and "failure" not in row:
            about = {"name": name, "device": row.pop("gpu")}
            if not args.conv_fusion:
                about["jobs"] = args.jobs
            elif name in old:
                about = old[name]
            results.update(about | row, args.json)
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
