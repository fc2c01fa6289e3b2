"""Our linen and nnx layers against Flax's own, from the same parameters."""

from functools import partial

import flax.linen
import flax.nnx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jax_cudnn_conv as jcc
import jax_cudnn_conv.linen
import jax_cudnn_conv.nnx

from ..helpers.support import assert_close, normal, on_cpu, run
from ..helpers.sweeps import grid

pytestmark = pytest.mark.usefixtures("exact")

IMAGE = (2, 7, 10, 4)
MASK = np.arange(3 * 2 * 4 * 6).reshape(3, 2, 4, 6) % 3 > 0
LAYERS = [
    ("Conv", IMAGE, {"kernel_size": (3, 2)}),
    ("Conv", IMAGE, {"kernel_size": (3, 3), "strides": 2, "use_bias": False}),
    ("Conv", IMAGE[1:], {"kernel_size": (3, 2), "padding": "CIRCULAR", "kernel_dilation": (1, 3)}),
    ("Conv", (3, *IMAGE), {"kernel_size": (4, 3), "padding": "REFLECT", "strides": None}),
    ("Conv", IMAGE, {"kernel_size": (3, 2), "padding": [1, (0, 2)], "input_dilation": 2}),
    ("Conv", IMAGE, {"kernel_size": (3, 2), "padding": 1, "feature_group_count": 2}),
    ("Conv", IMAGE, {"kernel_size": (3, 2), "mask": MASK}),
    ("Conv", IMAGE[1:], {"kernel_size": 3, "padding": "CAUSAL", "kernel_dilation": 2}),
    ("Conv", (2, 3, 5, 6, 4), {"kernel_size": (2, 3, 1), "padding": "VALID"}),
    ("ConvTranspose", IMAGE, {"kernel_size": (4, 3), "strides": (2, 2)}),
    ("ConvTranspose", IMAGE[1:], {"kernel_size": (3, 2), "padding": "VALID", "mask": MASK}),
    ("ConvTranspose", IMAGE[1:], {"kernel_size": 3, "padding": 2, "kernel_dilation": (2,)}),
    *(
        ("ConvTranspose", IMAGE, {"padding": "CIRCULAR", "transpose_kernel": flip} | geometry)
        for flip in (False, True)
        for geometry in (
            {"kernel_size": (5, 2), "strides": (2, 3)},
            {"kernel_size": (9, 4), "kernel_dilation": (3, 1)},
        )
    ),
]


def with_gradients(apply):
    def passes(params, x):
        y, pullback = jax.vjp(apply, params, x)
        return y, pullback(y)

    return passes


def linen_layer(module, name, x, **fields):
    layer = getattr(module, name)(6, **fields)
    model = flax.linen.Sequential([layer])
    return model.apply, model.init(jax.random.key(0), x)


def nnx_layer(module, name, x, **fields):
    layer = getattr(module, name)(x.shape[-1], 6, rngs=flax.nnx.Rngs(0), **fields)
    graph, params, rest = flax.nnx.split(layer, flax.nnx.Param, ...)
    return lambda params, x, **kwargs: flax.nnx.merge(graph, params, rest)(x, **kwargs), params


APIS = {
    "linen": (partial(linen_layer, jcc.linen), partial(linen_layer, flax.linen)),
    "nnx": (partial(nnx_layer, jcc.nnx), partial(nnx_layer, flax.nnx)),
}


def build_both(api, name, x, ours_only=None, **fields):
    """Our apply function, Flax's, and the parameters, which must start out equal."""
    make_ours, make_theirs = APIS[api]
    fields["bias_init"] = jax.nn.initializers.normal(1.0)
    with on_cpu():
        ours, our_params = make_ours(name, x, **fields, **(ours_only or {}))
        theirs, params = make_theirs(name, x, **fields)
    jax.tree.map(np.testing.assert_array_equal, our_params, params)
    return ours, theirs, jax.tree.map(np.asarray, params)


@grid(api=APIS, layer=LAYERS)
def test_same_parameters_values_and_gradients(rng, api, layer):
    name, shape, fields = layer
    x = normal(rng, shape)
    ours, theirs, params = build_both(api, name, x, **fields)
    with on_cpu():
        expected = jax.jit(with_gradients(theirs))(params, x)
    assert_close(run(with_gradients(ours), params, x), expected)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_activation_residual_and_dtype(rng, api, name):
    x, residual = normal(rng, IMAGE), normal(rng, (*IMAGE[:-1], 6))
    fields = {"kernel_size": (3, 2), "dtype": jnp.float16}
    ours, theirs, params = build_both(api, name, x, {"activation": "relu"}, **fields)
    with on_cpu():
        expected = np.maximum(np.asarray(theirs(params, x), np.float64) + residual, 0)
    y = run(lambda params, x, r: ours(params, x, residual=r), params, x, residual)
    assert y.dtype == jnp.float16
    assert_close(y, expected)


@pytest.mark.parametrize("api", APIS)
def test_the_users_own_convolution_is_kept(rng, api):
    def doubled(*args, **kwargs):
        return 2 * lax.conv_general_dilated(*args, **kwargs)

    x = normal(rng, IMAGE)
    fields = {"kernel_size": (3, 2), "conv_general_dilated": doubled}
    ours, theirs, params = build_both(api, "Conv", x, {"activation": "relu"}, **fields)
    with on_cpu():
        assert_close(ours(params, x), np.maximum(theirs(params, x), 0))


@pytest.mark.parametrize("api", APIS)
def test_the_drop_in_fits_flaxs_hook(rng, api):
    x, make = normal(rng, IMAGE), APIS[api][1]
    fields = {"kernel_size": (3, 2), "padding": 1}
    hooked, params = make("Conv", x, conv_general_dilated=jcc.conv_general_dilated, **fields)
    params = jax.tree.map(np.asarray, params)
    with on_cpu():
        expected = make("Conv", x, **fields)[0](params, x)
    assert_close(run(hooked, params, x), expected)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("Conv", {"kernel_size": (3, 3, 3, 3)}, "must have 4 spatial axes"),
        ("Conv", {"kernel_size": (3, 3), "feature_group_count": 3}, "=3 must divide"),
        ("Conv", {"kernel_size": (3, 3), "mask": MASK}, "mask must have the kernel's shape"),
        ("Conv", {"kernel_size": (3, 3), "strides": 0}, "strides must be an int of at least 1"),
        ("ConvTranspose", {"kernel_size": (3, 3), "padding": "REFLECT"}, "must be SAME, VALID"),
    ],
)
def test_bad_fields(rng, api, name, fields, message):
    def build_and_call(x):
        apply, params = APIS[api][0](name, x, **fields)
        return apply(params, x)

    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        jax.eval_shape(build_and_call, normal(rng, IMAGE))


class Network(flax.linen.Module):
    layers: object

    @flax.linen.compact
    def __call__(self, x):
        x = jax.nn.silu(self.layers.Conv(16, (3, 3))(x))
        x = jax.nn.silu(self.layers.Conv(32, (3, 3), strides=2)(x))
        x = jax.nn.silu(self.layers.ConvTranspose(16, (4, 4), strides=(2, 2))(x))
        return self.layers.Conv(3, (1, 1))(x)


def test_a_network_trains_from_flaxs_checkpoint_with_flaxs_loss_curve(rng):
    images = normal(rng, (4, 6, 8, 3))
    targets = np.roll(images, 1, axis=2)
    optimizer = optax.adam(3e-3)

    def train(layers, params):
        def loss(params):
            return jnp.mean((Network(layers).apply(params, images) - targets) ** 2)

        def step(state, _):
            value, gradients = jax.value_and_grad(loss)(state[0])
            updates, moments = optimizer.update(gradients, state[1])
            return (optax.apply_updates(state[0], updates), moments), value

        return lax.scan(step, (params, optimizer.init(params)), length=60)[1]

    with on_cpu():
        params = jax.jit(Network(flax.linen).init)(jax.random.key(0), images)
        expected = jax.jit(partial(train, flax.linen))(params)
        blank = jax.eval_shape(Network(jcc.linen).init, jax.random.key(1), images)
    restored = flax.serialization.from_bytes(blank, flax.serialization.to_bytes(params))
    losses = run(partial(train, jcc.linen), restored)
    assert losses[-1] < 0.25 * losses[0]
    np.testing.assert_allclose(losses, expected, rtol=1e-3)
