"""Norms as frameworks and people write them, and ways to compare their gradients."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

SPACE, EVERY = (1, 2), (0, 1, 2)


def of_flax(layer, **call):
    def norm(x, p):
        variables = {"params": {"scale": p[0].ravel(), "bias": p[1].ravel()}}
        variables["batch_stats"] = {"mean": jnp.zeros(x.shape[-1]), "var": jnp.ones(x.shape[-1])}
        y, state = layer.apply(variables, x, mutable="batch_stats", **call)
        return y + sum(state["batch_stats"].values())[None, None, None].astype(y.dtype)

    return norm


def of_nnx(make):
    def norm(x, p):
        layer = make(x.shape[-1], rngs=nnx.Rngs(0), param_dtype=p.dtype)
        layer.scale[...], layer.bias[...] = p[0].ravel(), p[1].ravel()
        return layer(x)

    return norm


def first(norm):
    """Runs on one channels-first example at a time, as in Equinox."""
    mapped = lambda x, p: jax.vmap(norm, (0, None), axis_name="batch")(x, p)  # noqa: E731
    return lambda x, p: mapped(x.transpose(0, 3, 1, 2), p.reshape(2, -1)).transpose(0, 2, 3, 1)


def equinox_group_norm(x, p):
    return eqx.tree_at(lambda m: (m.weight, m.bias), eqx.nn.GroupNorm(2, len(x)), tuple(p))(x)


def equinox_batch_norm(x, p):
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(
        len(x), "batch", mode="batch", dtype=x.dtype
    )
    return eqx.tree_at(lambda m: (m.weight, m.bias), layer, tuple(p))(x, state)[0]


def of_haiku(name, **fields):
    def norm(x, p):
        hk = pytest.importorskip("haiku")
        call = {"is_training": True} if name == "BatchNorm" else {}
        model = hk.transform_with_state(lambda x: getattr(hk, name)(**fields, name="n")(x, **call))
        params, state = jax.eval_shape(model.init, jax.random.key(0), x)
        params = {"n": {k: p[int(k == "offset")].reshape(v.shape) for k, v in params["n"].items()}}
        return model.apply(params, jax.tree.map(jnp.zeros_like, state), None, x)[0]

    return norm


def as_keras(x, p):
    mean, variance = x.mean(EVERY, keepdims=True), jnp.var(x, EVERY, keepdims=True)
    inverse = lax.rsqrt(variance + 1e-3) * p[0]
    return x * inverse + (p[1] - mean * inverse)


def centred_first(x, p):
    d = x - x.mean(SPACE, keepdims=True)
    return p[0] * (d / jnp.sqrt((d * d).mean(SPACE, keepdims=True) + 1e-5)) + p[1]


def with_film(x, p):
    y = linen.GroupNorm(2, use_scale=False, use_bias=False).apply({}, x + p[1])
    embedding = jnp.sin(jnp.arange(len(x))[:, None, None, None] * p[0])
    return y * (1 + embedding) + embedding**2


def as_tokens(x, p):
    flat = x.reshape(len(x), -1, 2, x.shape[-1] // 2)
    mean, deviation = flat.mean((1, 3), keepdims=True), flat.std((1, 3), keepdims=True)
    return ((flat - mean) / (deviation + 1e-5)).reshape(x.shape) * p[0]


AFFINE = {"create_scale": True, "create_offset": True}
NORMS = {
    "linen batch": of_flax(linen.BatchNorm(False)),
    "linen batch, two passes": of_flax(linen.BatchNorm(False, use_fast_variance=False)),
    "linen group": of_flax(linen.GroupNorm(2)),
    "linen group, a single one": of_flax(linen.GroupNorm(1)),
    "linen instance": of_flax(linen.InstanceNorm()),
    "nnx batch": of_nnx(nnx.BatchNorm),
    "nnx group": of_nnx(partial(nnx.GroupNorm, num_groups=4)),
    "equinox group": first(equinox_group_norm),
    "equinox instance, pooled over vmap": first(equinox_batch_norm),
    "haiku batch": of_haiku("BatchNorm", **AFFINE, decay_rate=0.9),
    "haiku group": of_haiku("GroupNorm", groups=2),
    "haiku instance": of_haiku("InstanceNorm", **AFFINE),
    "keras-like batch": as_keras,
    "jitted batch": jax.jit(as_keras),
    "centred instance": centred_first,
    "film group": with_film,
    "tokens group": as_tokens,
    "float32 group": lambda x, p: jax.nn.silu(as_tokens(x.astype(p.dtype), p)).astype(x.dtype),
}


def loss(fn):
    return lambda *arguments: jnp.sum(jnp.sin(fn(*arguments).astype(arguments[-1].dtype)))


def with_gradients(fn):
    return lambda *a: (fn(*a), jax.grad(loss(fn), range(len(a)))(*a))


def close(got, want, bound=1e-4):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.linalg.norm(a - b) <= bound * np.linalg.norm(b)
