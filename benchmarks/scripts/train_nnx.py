"""A residual network in Flax nnx."""

from typing import Any

import jax
import optax
from common import ARGS, CLASSES, WIDTH, cross_entropy, train
from flax import nnx


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        blocks = range(ARGS.blocks)
        self.stem = nnx.Conv(3, WIDTH, (3, 3), rngs=rngs)
        self.norms = nnx.List([nnx.BatchNorm(WIDTH, rngs=rngs) for _ in blocks])
        self.convs = nnx.List([nnx.Conv(WIDTH, WIDTH, (3, 3), rngs=rngs) for _ in blocks])
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.stem(x)
        for norm, conv in zip(self.norms, self.convs, strict=True):
            x = x + conv(nnx.relu(norm(x)))
        return self.head(x.mean((1, 2)))


@nnx.jit
def update(model: Any, optimizer: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda model: cross_entropy(model(images), labels))(model)
    optimizer.update(model, gradients)
    return loss


model = Network(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
train(lambda _, *batch: (None, update(model, optimizer, *batch)), None)
