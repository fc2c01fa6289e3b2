"""Models from other people's packages, unedited and in float32, which is their default."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class _Built(NamedTuple):
    parameters: Any  # Their shapes.
    apply: Callable[[Any, jax.Array, bool], jax.Array]  # The flag says whether it is training.


def _xception(_: jax.ShapeDtypeStruct) -> _Built:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    with jax.default_device(jax.devices("cpu")[0]):  # It compiles an initialiser for each shape.
        model = keras.applications.Xception(weights=None, classifier_activation=None)
    # The benchmark draws a parameter by its name.
    shapes = [
        [{v.name.replace("gamma", "scale"): jax.ShapeDtypeStruct(v.shape, v.dtype)} for v in group]
        for group in (model.trainable_variables, model.non_trainable_variables)
    ]

    def apply(parameters: Any, x: jax.Array, training: bool) -> jax.Array:
        y: jax.Array
        y, _ = model.stateless_call(*map(jax.tree.leaves, parameters), x, training=training)
        return y

    return _Built(shapes, apply)


def _stable_diffusion(x: jax.ShapeDtypeStruct) -> _Built:
    from diffusers import FlaxUNet2DConditionModel

    model: Any = FlaxUNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(320, 640), layers_per_block=1, cross_attention_dim=768,
    )  # fmt: skip

    def conditioned(x: jax.Array) -> tuple[jax.Array, ...]:
        text = jnp.sin(x[:, 0, 0, :1, None] + jnp.arange(77 * 768).reshape(77, 768))
        return x, jnp.arange(len(x)), text

    shapes = jax.eval_shape(lambda x: model.init(jax.random.key(0), *conditioned(x)), x)
    return _Built(shapes, lambda p, x, _: model.apply(p, *conditioned(x)).sample)


def _dilated_resnet(x: jax.ShapeDtypeStruct) -> _Built:
    import equinox as eqx
    from pdequinox.arch import DilatedResNet

    model = eqx.filter_eval_shape(DilatedResNet, 2, x.shape[1], x.shape[1], key=jax.random.key(0))
    shapes, rest = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    return _Built(shapes, lambda p, x, _: jax.vmap(eqx.combine(p, rest))(x))


@dataclasses.dataclass(frozen=True)
class ShippedModel:
    build: Callable[[jax.ShapeDtypeStruct], _Built]
    input_shape: tuple[int, ...]
    dtype, trains = jnp.float32, True

    @functools.cached_property
    def _built(self) -> _Built:
        return self.build(jax.ShapeDtypeStruct(self.input_shape, self.dtype))

    def parameters(self) -> Any:
        """Their shapes."""
        return self._built.parameters

    def apply(self, training: bool, parameters: Any, x: jax.Array) -> jax.Array:
        return self._built.apply(parameters, x, training)


SHIPPED_MODELS = {
    "keras_xception": ShippedModel(_xception, (32, 299, 299, 3)),
    "diffusers_unet": ShippedModel(_stable_diffusion, (16, 4, 32, 32)),
    "pdequinox_resnet": ShippedModel(_dilated_resnet, (32, 2, 128, 128)),
}
