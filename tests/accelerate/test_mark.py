"""The mark, wherever it stands, and the hook that finds it."""

import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from flax import linen
from jax._src.interpreters import mlir

from jax_cudnn_conv import accelerate
from jax_cudnn_conv._passes import hook

from ..helpers.support import lower_for_cuda

pytestmark = pytest.mark.jax_range

MODEL = linen.Sequential(
    [linen.Conv(64, (3, 3)), linen.GroupNorm(8), linen.silu, linen.Conv(64, (3, 3))]
)
X = jax.ShapeDtypeStruct((8, 32, 32, 64), "float32")
VARIABLES = jax.eval_shape(MODEL.init, jax.random.key(0), X)


def step(apply):
    def passes(variables, x):
        y, pullback = jax.vjp(apply, variables, x)
        return pullback(y)

    return passes


def our_calls(function):
    return sorted(
        re.findall(
            r"custom_call @jax_cudnn_conv\w*\(.*?\) (.*)", lower_for_cuda(function, VARIABLES, X)
        )
    )


@pytest.mark.parametrize(
    "placed",
    [
        lambda f: accelerate(step(f)),
        lambda f: accelerate(jax.jit(step(f))),
        lambda f: jax.jit(accelerate(step(jax.jit(f)))),
        lambda f: step(jax.jit(accelerate(f))),
        lambda f: step(accelerate(accelerate(f))),
    ],
)
def test_the_calls_are_the_same_wherever_it_stands(placed):
    expected = our_calls(step(accelerate(MODEL.apply)))
    assert len(expected) >= 6
    assert our_calls(placed(MODEL.apply)) == expected


def test_it_calls_the_function_once_and_with_real_arrays():
    function, x = mock.Mock(side_effect=lambda x: 1 if x.sum() > 0 else 0), jnp.ones(3)
    assert accelerate(lambda x: function(x))(x) == 1
    function.assert_called_once_with(x)


def test_a_program_with_no_mark_lowers_as_without_us():
    function = step(partial(jax.checkpoint(jax.jit(MODEL.apply))))
    with_hook = lower_for_cuda(function, VARIABLES, X)
    jax.clear_caches()
    with mock.patch.object(mlir, "jaxpr_subcomp", mlir.jaxpr_subcomp.__wrapped__):
        assert lower_for_cuda(function, VARIABLES, X) == with_hook


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_the_mark_never_reaches_xla(platform):
    traced = jax.jit(accelerate(step(jax.jit(MODEL.apply)))).trace(VARIABLES, X)
    assert "frontend_attributes" not in traced.lower(lowering_platforms=(platform,)).as_text()


def test_a_jax_in_which_the_hook_has_moved_is_named(monkeypatch):
    monkeypatch.delattr(mlir, "jaxpr_subcomp")
    with pytest.raises(ImportError, match=f"cannot follow the lowering of JAX {jax.__version__}"):
        hook.install()
