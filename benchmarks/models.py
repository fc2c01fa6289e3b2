"""Times whole models beside plain XLA: training step, inference, first call and memory."""

import argparse
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_conv
from jax_cudnn_conv._api.compare.measuring import milliseconds, prepare

from .helpers import results
from .helpers.report import parse_models, print_header, print_row
from .helpers.results import Row
from .helpers.rounds import in_rounds
from .helpers.wall_time import wall_time
from .networks.equinox_models import EQUINOX_MODELS
from .networks.generative import GENERATIVE_MODELS
from .networks.linen_models import LINEN_MODELS, LinenModel
from .networks.normalised import NORMALISED_MODELS
from .networks.shipped import SHIPPED_MODELS

MODELS: dict[str, Any] = {
    **LINEN_MODELS,
    **EQUINOX_MODELS,
    **NORMALISED_MODELS,
    **GENERATIVE_MODELS,
    **SHIPPED_MODELS,
}
_TORCH = "torch.compile"
_TOLERANCE = 0.05  # Of the output's norm. Every layer rounds to bfloat16 anew.
_FIGURES = {
    "training_ms": "Training, ms",
    "inference_ms": "Inference, ms",
    "first_call_s": "First call, s",
    "training_mib": "Training, MiB",
    "inference_mib": "Inference, MiB",
}

Case = tuple[str, str]  # A model and a way.


def inputs(model: Any) -> tuple[Any, jax.Array]:
    """Drawn on the host, since a model's own initialisation would tune its layers."""
    rng = np.random.default_rng(0)

    def draw(path: Any, leaf: Any) -> np.ndarray:
        name, noise = jax.tree_util.keystr(path[-1:]), rng.standard_normal(leaf.shape, np.float32)
        if "kernel" in name or "weight" in name:
            outputs = leaf.shape[-1 if "kernel" in name else 0]
            return noise / np.float32(math.sqrt(noise.size / outputs))
        return 0.1 * noise + np.float32("scale" in name or "var" in name)

    x = rng.standard_normal(model.input_shape, np.float32).astype(model.dtype)
    return jax.device_put((jax.tree.map_with_path(draw, model.parameters()), x))


def function(model: Any, way: str, training: bool) -> Callable[..., Any]:
    """The loss and the parameters' gradients, or else the output."""
    apply: Callable[..., Any] = partial(model.apply, way, training)
    if way == "accelerate":
        apply = jax_cudnn_conv.accelerate(apply)
    if not training:
        return apply
    return jax.value_and_grad(lambda p, x: jnp.mean(apply(p, x).astype(jnp.float32) ** 2))


def sample(tree: Any) -> np.ndarray:
    """Evenly spaced elements of every array."""
    flat = np.concatenate([np.asarray(a, np.float32).ravel() for a in jax.tree.leaves(tree)])
    return flat[:: flat.size // 100_000 | 1]


def _prepare_torch(name: str) -> Callable[[], Row]:
    """A training step, or for a model that is not trained, inference."""
    from .helpers.torch_steps import torch_step
    from .networks.torch_models import TORCH_MODELS

    if name not in TORCH_MODELS:
        return lambda: {"samples": []}
    model = MODELS[name]
    is_16_bit = jnp.dtype(model.dtype).itemsize == 2
    step = torch_step(TORCH_MODELS[name](), model.input_shape, is_16_bit, model.trains)
    row = {"first_call_s": wall_time(step, calls=1, rounds=1) / 1e6, "samples": []}
    return lambda: row | {"training_ms" if model.trains else "inference_ms": milliseconds(step)[0]}


def _prepare(case: Case) -> Callable[[], Row]:
    name, way = case
    if way == _TORCH:
        return _prepare_torch(name)
    model = MODELS[name]
    arguments = inputs(model)
    steps = {
        kind: prepare(function(model, way, kind == "training"), arguments)
        for kind in ["training"] * model.trains + ["inference"]
    }
    row: Row = {f"{kind}_mib": step.bytes / 2**20 for kind, step in steps.items()}
    row["first_call_s"] = next(iter(steps.values())).first_call_seconds
    row["samples"] = [sample(steps["inference"].call())]
    if model.trains:
        row["samples"].append(sample(steps["training"].call()[1]))
    return lambda: row | {f"{kind}_ms": milliseconds(s.call)[0] for kind, s in steps.items()}


def _measure(cases: Sequence[Case], jobs: int) -> Iterator[Row]:
    """In their order. With one job, each has a new process, in which nothing has been tuned."""
    for group in [cases] if jobs > 1 else [[case] for case in cases]:
        rows = {row["case"]: row for row in in_rounds(_prepare, group, jobs)}
        yield from (rows[case] for case in group)


def _report(row: Row, xla: Row) -> bool:
    """Prints it, and returns whether it is right."""
    if "failure" in row:
        print_row(*row["case"], f"failed: {row['failure']}")
        return False
    cells = [f"{row[key]:.4g}" if key in row else "" for key in _FIGURES]
    errors = []
    if row is not xla and "failure" not in xla:
        cells = [
            cell and f"{cell} ({xla[key] / row[key]:.2f})"
            for cell, key in zip(cells, _FIGURES, strict=True)
        ]
        pairs = zip(row["samples"], xla["samples"], strict=False)
        errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]
    print_row(*row["case"], *cells, *[*(f"{error:.0e}" for error in errors), "", ""][:2])
    return all(error < _TOLERANCE for error in errors[:1]) and math.isfinite(sum(errors))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add, ours = parser.add_argument, LinenModel.ways[1:]
    add("--ways", nargs="+", choices=ours, default=ours)
    add("--torch", action="store_true", help=f"add {_TORCH}, for six of the models")
    args, names = parse_models(parser, MODELS)
    cases = [
        (name, way)
        for name in names
        for way in ["XLA", *(w for w in MODELS[name].ways if w in args.ways)]
        + [_TORCH] * args.torch
    ]

    print_header("Model", "Way", *_FIGURES.values(), "Outputs differ by", "Gradients differ by")
    right, records = True, dict[str, Row]()
    for row in _measure(cases, args.jobs):
        name, way = row["case"]
        if way == "XLA":
            xla = row
        right &= _report(row, xla)
        record = records.setdefault(name, {"name": name, "device": row.get("gpu")})
        record[way] = {key: row[key] for key in _FIGURES if key in row}
        if args.json:
            results.save([*records.values()], args.json)
    print(f"\n{record['device']}. In brackets: XLA's figure over that one.")
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
