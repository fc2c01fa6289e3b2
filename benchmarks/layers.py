"""Times and checks single layers: this library, XLA and PyTorch, all three passes."""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path

import torch

import jax_cudnn_conv

from .helpers import reference, results
from .helpers.contenders import CONTENDERS, with_even_padding
from .helpers.report import parse_layers, print_header, print_row
from .helpers.results import Row, over_floor, speedup
from .helpers.timing import gpu_time
from .helpers.workload import Layer


def _measure(layer: Layer, contenders: list[str]) -> Row:
    variants = {c: with_even_padding(layer) if c == "PyTorch" else layer for c in contenders}
    tensors = {variant: reference.random_tensors(variant) for variant in set(variants.values())}
    expected = {variant: reference.three_passes(variant, t) for variant, t in tensors.items()}
    torch.cuda.synchronize()
    passes = {name: CONTENDERS[name](v, tensors[v]) for name, v in variants.items()}

    row: Row = {}
    for name, variant in variants.items():
        start = time.perf_counter()
        outputs = [pass_.convert(pass_.call()) for pass_ in passes[name]]
        first_call = time.perf_counter() - start
        errors = list(map(reference.error, outputs, expected[variant]))
        right = max(errors) <= reference.TOLERANCE[layer.dtype]
        row[name] = {"errors": errors, "right": right, "first_call_s": first_call}
        row[name] |= {"us": [], "kernels": []}
    # Everyone has tuned by now, which leaves the clock throttled for a moment.
    time.sleep(0.3)
    for index in range(3):
        for name in contenders:
            microseconds, kernels = gpu_time(passes[name][index].call)
            row[name]["us"].append(microseconds)
            row[name]["kernels"].append(kernels)
    return row


def _print_layer(row: Row, peers: list[str]) -> None:
    def times(result: Row) -> str:
        text = " / ".join(f"{us:.0f}" for us in result["us"])
        return text if result["right"] else f"{text} (error {max(result['errors']):.1e})"

    print_row(
        row["name"],
        f"{row['floor']:.0f}",
        *(times(row[name]) for name in ("ours", *peers)),
        *(f"{speedup(row, peer):.2f}" for peer in peers),
    )


def _print_summary(rows: list[Row], peers: list[str]) -> None:
    print()
    print_header("Geometric mean", "Ours / floor", *(f"{peer} / ours" for peer in peers))
    for family in (*dict.fromkeys(row["family"] for row in rows), "all"):
        members = [row for row in rows if family in (row["family"], "all")]
        ratios = [[over_floor(row, "ours") for row in members]]
        ratios += [[speedup(row, peer) for row in members] for peer in peers]
        print_row(family, *(f"{statistics.geometric_mean(r):.2f}" for r in ratios))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    add = parser.add_argument
    add("--peers", nargs="*", choices=["XLA", "PyTorch"], default=["XLA", "PyTorch"])
    add("--json", type=Path, help="also write every time, error and kernel name here")
    add("--bandwidth", type=float, default=4.3, help="TB/s, for the floor (default: an H200's)")
    add("--teraflops", type=float, default=798.0, help="in 16 bits, likewise")
    return parser


def main() -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    parser = _parser()
    args, layers = parse_layers(parser)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU and a CUDA build of PyTorch")
    jax_cudnn_conv.set_options(fallback="error")

    peers, device = args.peers, torch.cuda.get_device_name()
    print(f"{device}; us for forward / input gradient / weight gradient\n")
    print_header("Layer", "Floor", "Ours", *peers, *(f"{peer} / ours" for peer in peers))
    rows = []
    for layer in layers:
        floor = layer.floor(args.bandwidth, args.teraflops)
        row: Row = {"name": layer.name, "family": layer.family, "floor": floor, "device": device}
        rows.append(row | _measure(layer, ["ours", *peers]))
        _print_layer(rows[-1], peers)
        if args.json:
            results.save(rows, args.json)
    _print_summary(rows, peers)
    return 0 if all(row["ours"]["right"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
