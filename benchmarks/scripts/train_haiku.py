"""A residual network in Haiku."""

from functools import partial
from typing import Any

import haiku as hk
import jax
import optax
from common import ARGS, CLASSES, IMAGES, WIDTH, cross_entropy, train


def forward(x: jax.Array) -> jax.Array:
    x = hk.Conv2D(WIDTH, 3)(x)
    for _ in range(ARGS.blocks):
        x = x + hk.Conv2D(WIDTH, 3)(jax.nn.relu(hk.BatchNorm(True, True, 0.9)(x, True)))
    return hk.Linear(CLASSES)(x.mean((1, 2)))


network: Any = hk.without_apply_rng(hk.transform_with_state(forward))
adam = optax.adam(1e-3)


@partial(jax.jit, donate_argnums=0)
def step(state: Any, images: jax.Array, labels: jax.Array) -> Any:
    def loss(params: Any) -> Any:
        logits, changed = network.apply(params, state["stats"], images)
        return cross_entropy(logits, labels), changed

    (value, stats), gradients = jax.value_and_grad(loss, has_aux=True)(state["params"])
    updates, moments = adam.update(gradients, state["moments"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "stats": stats, "moments": moments}, value


params, stats = jax.jit(network.init)(jax.random.key(0), IMAGES)
train(step, {"params": params, "stats": stats, "moments": adam.init(params)})
