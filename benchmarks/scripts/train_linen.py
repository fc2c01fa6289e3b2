"""A residual network in Flax linen."""

from functools import partial
from typing import Any

import jax
import optax
from common import ARGS, CLASSES, IMAGES, WIDTH, cross_entropy, train
from flax import linen


class Network(linen.Module):
    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = linen.Conv(WIDTH, (3, 3))(x)
        for _ in range(ARGS.blocks):
            x = x + linen.Conv(WIDTH, (3, 3))(linen.relu(linen.BatchNorm(False)(x)))
        return linen.Dense(CLASSES)(x.mean((1, 2)))


model, adam = Network(), optax.adam(1e-3)
variables = jax.jit(model.init)(jax.random.key(0), IMAGES)


@partial(jax.jit, donate_argnums=0)
def step(state: Any, images: jax.Array, labels: jax.Array) -> Any:
    params, stats, moments = state

    def loss(params: Any) -> Any:
        given = {"params": params, "batch_stats": stats}
        logits, changed = model.apply(given, images, mutable="batch_stats")
        return cross_entropy(logits, labels), changed["batch_stats"]

    (value, stats), gradients = jax.value_and_grad(loss, has_aux=True)(params)
    updates, moments = adam.update(gradients, moments)
    return (optax.apply_updates(params, updates), stats, moments), value


train(step, (variables["params"], variables["batch_stats"], adam.init(variables["params"])))
