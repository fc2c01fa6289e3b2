"""A residual network in Equinox, with its channels first."""

from typing import Any

import equinox as eqx
import jax
import optax
from common import ARGS, CLASSES, IMAGES, WIDTH, cross_entropy, train


class Network(eqx.Module):
    stem: eqx.nn.Conv2d
    norms: list[eqx.nn.GroupNorm]
    convs: list[eqx.nn.Conv2d]
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array) -> None:
        first, last, *keys = jax.random.split(key, ARGS.blocks + 2)
        self.stem = eqx.nn.Conv2d(3, WIDTH, 3, padding=1, key=first)
        self.norms = [eqx.nn.GroupNorm(8, WIDTH) for _ in keys]
        self.convs = [eqx.nn.Conv2d(WIDTH, WIDTH, 3, padding=1, key=key) for key in keys]
        self.head = eqx.nn.Linear(WIDTH, CLASSES, key=last)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.stem(x)
        for norm, conv in zip(self.norms, self.convs, strict=True):
            x = x + conv(jax.nn.silu(norm(x)))
        return self.head(x.mean((1, 2)))


network, adam = Network(jax.random.key(0)), optax.adam(1e-3)


@eqx.filter_jit
def step(state: Any, images: jax.Array, labels: jax.Array) -> Any:
    model, moments = state
    loss, gradients = eqx.filter_value_and_grad(
        lambda model: cross_entropy(jax.vmap(model)(images), labels)
    )(model)
    updates, moments = adam.update(gradients, moments)
    return (eqx.apply_updates(model, updates), moments), loss


train(step, (network, adam.init(eqx.filter(network, eqx.is_array))), IMAGES.transpose(0, 3, 1, 2))
