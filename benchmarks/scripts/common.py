"""What the training scripts beside this file share. None of them knows of jax_cudnn_conv."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

_parser = argparse.ArgumentParser()
_parser.add_argument("--batch", type=int, default=512)
_parser.add_argument("--blocks", type=int, default=4)
_parser.add_argument("--steps", type=int, default=60, help="in an epoch")
_parser.add_argument("--epochs", type=int, default=5)
ARGS = _parser.parse_args()
WIDTH, CLASSES = 128, 10

_rng = np.random.default_rng(0)
IMAGES = jax.device_put(_rng.standard_normal((ARGS.batch, 32, 32, 3), np.float32))
LABELS = jax.device_put(_rng.integers(CLASSES, size=ARGS.batch))


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def log_epoch(loss: Any, start: float) -> None:
    loss = float(loss)
    milliseconds = 1e3 * (time.perf_counter() - start) / ARGS.steps
    print(f"loss {loss:.4f}, {milliseconds:.3f} ms a step", flush=True)


def train(step: Callable[..., Any], state: Any, images: jax.Array = IMAGES) -> None:
    for _ in range(ARGS.epochs):
        start = time.perf_counter()
        for _ in range(ARGS.steps):
            state, loss = step(state, images, LABELS)
        log_epoch(loss, start)
