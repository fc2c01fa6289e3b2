"""Trains a small ResNet and a small diffusion model from several seeds, in float32 under plain XLA
and with `compute_dtype`. The data are patches of scikit-image's sample photos."""

import argparse
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import skimage.data
from flax import linen

from jax_cudnn_conv import accelerate, options

from .helpers import results
from .helpers.report import print_header, print_row
from .helpers.results import MIXED, Row
from .helpers.rounds import in_rounds

_PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "hubble_deep_field")
_WAYS = ("XLA", MIXED)
_BATCH, _SIZE, _WIDTH = 128, 32, 64
_STEPS, _TEST_BATCHES, _SEEDS = 1000, 40, 5


def _patches(photos: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns patches, and the number of each one's photo."""
    ends = np.subtract(photos.shape[:3], (0, _SIZE, _SIZE))
    corners = jax.random.randint(key, (_BATCH, 3), 0, ends)
    cut = jax.vmap(lambda at: jax.lax.dynamic_slice(photos, (*at, 0), (1, _SIZE, _SIZE, 3))[0])
    return cut(corners), corners[:, 0]


class _ResNet(linen.Module):
    """Tells which photo a noisy patch is from, without its mean colour. It returns its loss."""

    @linen.compact
    def __call__(self, patches: jax.Array, labels: jax.Array, key: jax.Array) -> jax.Array:
        def normalised(x: jax.Array) -> jax.Array:
            return linen.BatchNorm(False)(linen.Conv(_WIDTH, (3, 3), use_bias=False)(x))

        x = (
            patches
            - patches.mean((1, 2), keepdims=True)
            + jax.random.normal(key, patches.shape) / 2
        )
        x = linen.relu(normalised(x))
        for _ in range(3):
            x = linen.relu(x + normalised(linen.relu(normalised(x))))
            x = linen.max_pool(x, (2, 2), (2, 2))
        logits = linen.Dense(len(_PHOTOS))(x.mean((1, 2)))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class _Diffusion(linen.Module):
    """A U-Net that predicts the noise in a patch. It returns its loss."""

    @linen.compact
    def __call__(self, patches: jax.Array, _: jax.Array, key: jax.Array) -> jax.Array:
        time_key, noise_key = jax.random.split(key)
        angle = jax.random.uniform(time_key, (_BATCH, 1, 1, 1), maxval=np.pi / 2)
        noise = jax.random.normal(noise_key, patches.shape)
        time = linen.silu(linen.Dense(_WIDTH)(jnp.sin(angle * np.arange(1.0, 33.0))))

        def block(x: jax.Array) -> jax.Array:
            y = linen.Conv(_WIDTH, (3, 3))(linen.silu(linen.GroupNorm(8)(x)))
            y = linen.silu(linen.GroupNorm(8)(y + linen.Dense(_WIDTH)(time)))
            return x[..., -_WIDTH:] + linen.Conv(_WIDTH, (3, 3))(y)

        skip = block(linen.Conv(_WIDTH, (3, 3))(jnp.cos(angle) * patches + jnp.sin(angle) * noise))
        x = block(linen.avg_pool(skip, (2, 2), (2, 2))).repeat(2, 1).repeat(2, 2)
        x = block(jnp.concatenate([x, skip], -1))
        return jnp.mean((linen.Conv(3, (3, 3))(linen.silu(linen.GroupNorm(8)(x))) - noise) ** 2)


_MODELS = {"resnet": _ResNet(), "diffusion": _Diffusion()}


def _final_losses(case: Any) -> Callable[[], Row]:
    """The losses on fresh patches, which are the same for every seed."""
    name, way = case
    model, adam = _MODELS[name], optax.adam(optax.cosine_decay_schedule(2e-3, _STEPS))
    photos = np.stack([getattr(skimage.data, photo)()[:300, :400] for photo in _PHOTOS])

    @jax.jit
    def train(photos: jax.Array, key: jax.Array) -> jax.Array:
        variables = model.init(key, *_patches(photos, key), key)

        def loss(params: Any, key: jax.Array) -> Any:
            first, second = jax.random.split(key)
            given = {**variables, "params": params}
            return model.apply(given, *_patches(photos, first), second, mutable="batch_stats")[0]

        def step(state: Any, key: jax.Array) -> Any:
            params, moments = state
            updates, moments = adam.update(jax.grad(loss)(params, key), moments)
            return (optax.apply_updates(params, updates), moments), None

        start = variables["params"], adam.init(variables["params"])
        (params, _), _ = jax.lax.scan(step, start, jax.random.split(key, _STEPS))
        tests = jax.random.split(jax.random.key(_SEEDS), _TEST_BATCHES)
        return jax.lax.map(lambda key: loss(params, key), tests).mean()

    run = train if way == "XLA" else accelerate(train)
    with options(compute_dtype="bfloat16"):
        losses = [
            float(run(photos / np.float32(127.5) - 1, jax.random.key(s))) for s in range(_SEEDS)
        ]
    return lambda: {"losses": losses}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()
    cases = [(name, way) for name in _MODELS for way in _WAYS]
    rows = {row["case"]: row for row in in_rounds(_final_losses, cases, len(cases))}
    if failures := [row["failure"] for row in rows.values() if "failure" in row]:
        raise SystemExit(failures[0])

    print_header("Model", *(f"{way}: mean ± deviation" for way in _WAYS))
    is_right = True
    for name in _MODELS:
        plain, mixed = both = [rows[name, way]["losses"] for way in _WAYS]
        print_row(name, *(f"{statistics.mean(x):.4g} ± {statistics.stdev(x):.1g}" for x in both))
        is_right &= min(plain) <= statistics.mean(mixed) <= max(plain)
        if args.json:
            about = {"name": name, "device": rows[name, "XLA"]["gpu"]}
            results.update(about | dict(zip(_WAYS, both, strict=True)), args.json)
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
