"""Models from other people's packages, unedited. Each takes a dtype, and gives a call."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

Call = tuple[Any, ...]  # A function, and its arguments.


def _data(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def diffusers_vae(dtype: str) -> Call:
    """Stable Diffusion's autoencoder, in linen."""
    from diffusers import FlaxAutoencoderKL

    model: Any = FlaxAutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4, up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512), layers_per_block=2, dtype=jnp.dtype(dtype),
    )  # fmt: skip
    x = _data(4, 3, 256, 256)
    return model.apply, jax.eval_shape(model.init, jax.random.key(0), x), x


def diffuse_unet(dtype: str) -> Call:
    """A diffusion U-Net with dropout, and attention at its two lowest resolutions, in nnx."""
    from diffuse.neural_network import CondUNet2D
    from flax import nnx

    model = nnx.eval_shape(
        lambda: CondUNet2D(attention_resolutions=(4, 8), dtype=jnp.dtype(dtype), rngs=nnx.Rngs(0))
    )
    return model, _data(64, 64, 64, 3), _data(64, 1)


def equimo_convnext(dtype: str) -> Call:
    """ConvNeXt-T in Equinox, with its weights in that dtype too."""
    import equinox as eqx
    from equimo.vision.models.convnext import convnext_tiny

    def build() -> Any:
        model = convnext_tiny(num_classes=1000, key=jax.random.key(0))
        return jax.tree.map(lambda a: a.astype(dtype) if eqx.is_inexact_array(a) else a, model)

    def batched(model: Any, x: jax.Array) -> jax.Array:
        return jax.vmap(partial(model, key=jax.random.key(1)))(x.astype(dtype))

    return batched, eqx.filter_eval_shape(build), _data(64, 3, 224, 224)


def pdequinox_unet(_: str) -> Call:
    """A U-Net with periodic borders and group norms, in Equinox. It knows only float32."""
    import equinox as eqx
    from pdequinox.arch import ClassicUNet

    model = eqx.filter_eval_shape(ClassicUNet, 2, 2, 2, hidden_channels=32, key=jax.random.key(0))
    return lambda model, x: jax.vmap(model)(x), model, _data(32, 2, 128, 128)


def _haiku(name: str, dtype: str) -> Call:
    """Builds it under the policy for mixed precision of Haiku's own ImageNet example."""
    import haiku as hk
    import jmp

    network = getattr(hk.nets, name)
    hk.mixed_precision.set_policy(network, jmp.get_policy(f"p=f32,c={dtype},o=f32"))
    hk.mixed_precision.set_policy(hk.BatchNorm, jmp.get_policy(f"p=f32,c=f32,o={dtype}"))
    model: Any = hk.without_apply_rng(
        hk.transform_with_state(lambda x: network(num_classes=1000)(x, is_training=True))
    )
    x = _data(128, 224, 224, 3)
    return model.apply, *jax.eval_shape(model.init, jax.random.key(0), x), x


def keras_efficientnet(dtype: str) -> Call:
    """EfficientNet-B0 under Keras's policy for mixed precision."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(dtype if dtype == "float32" else f"mixed_{dtype}")
    with jax.default_device(jax.devices("cpu")[0]):  # It compiles an initialiser for each shape.
        model = keras.applications.EfficientNetB0(weights=None, classifier_activation=None)
    variables = (model.trainable_variables, model.non_trainable_variables)
    values = [[variable.numpy() for variable in group] for group in variables]
    return (
        partial(model.stateless_call, training=True),
        *jax.device_put(values),
        _data(64, 224, 224, 3),
    )


# All ship in float32. Each is timed in the dtype beside it, by its package's own switch.
PACKAGE_MODELS: dict[str, tuple[Callable[[str], Call], str]] = {
    "diffusers_vae": (diffusers_vae, "bfloat16"),
    "diffuse_unet": (diffuse_unet, "bfloat16"),
    "equimo_convnext": (equimo_convnext, "bfloat16"),
    "pdequinox_unet": (pdequinox_unet, "float32"),
    "haiku_resnet50": (partial(_haiku, "ResNet50"), "bfloat16"),
    "haiku_mobilenet": (partial(_haiku, "MobileNetV1"), "bfloat16"),
    "keras_efficientnet": (keras_efficientnet, "bfloat16"),
}
