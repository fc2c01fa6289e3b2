"""`install`, `uninstall` and `disabled`."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

import jax_cudnn_conv as jcc
from jax_cudnn_conv._runtime.options import current_options

from ..helpers.support import (
    assert_close,
    channels_last,
    handler_calls,
    lower_for_cuda,
    normal,
    on_cpu,
)

pytestmark = pytest.mark.jax_range

X, W = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((8, 32, 32, 64), (3, 3, 64, 64)))


def layer(x, w):
    y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, channels_last(2))
    return jnp.tanh(jax.nn.standardize(y, (0, 1, 2)))


def step(first=layer, second=layer):
    return jax.grad(lambda x, w: jnp.sin(second(first(x, w), w)).sum(), (0, 1))


def counts(function):
    """The numbers of XLA's convolutions and of ours."""
    text = lower_for_cuda(function, X, W)
    assert "frontend_attributes" not in text
    return text.count("stablehlo.convolution"), text.count("@jax_cudnn_conv(")


@pytest.fixture(autouse=True)
def _undone():
    yield
    jcc.uninstall()


def test_it_gives_the_program_that_accelerate_gives():
    expected = lower_for_cuda(jcc.accelerate(step()), X, W)
    jcc.install()
    assert lower_for_cuda(step(), X, W) == expected


def test_it_holds_for_what_was_compiled_before_and_can_be_repeated_and_undone(rng, calls):
    function, arrays = jax.jit(step()), (normal(rng, (2, 6, 6, 16)), normal(rng, (3, 3, 16, 16)))
    arrays = jax.device_put(arrays, jax.devices("cpu")[0])
    expected = function(*arrays)
    assert not calls
    jcc.install(fallback="error", fusion=False)
    jcc.install(fusion=True)
    assert_close(function(*arrays), expected, "tf32")
    assert [call["pass"] for call in calls if "pass" in call].count("fprop") > 0
    jcc.uninstall()
    jcc.uninstall()
    assert (current_options().fallback, current_options().fusion) == ("allow", True)
    assert counts(step()) == (6, 0)


def test_it_holds_in_other_threads_and_within_options():
    jcc.install()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(counts, step()).result() == (0, 6)
    with jcc.options(deterministic=True):
        assert ["deterministic = 1" in c for c in handler_calls(step(), X, W)] == [True] * 6
    jcc.set_options(autotune=False)
    try:
        assert ["autotune = 0" in call for call in handler_calls(step(), X, W)] == [True] * 6
    finally:
        jcc.set_options(autotune=True)


def test_bad_options_change_nothing():
    with pytest.raises(TypeError, match="unknown option 'dtype'"):
        jcc.install(dtype="bfloat16")
    assert counts(step()) == (6, 0)


@pytest.mark.parametrize(
    "inner", [layer, jax.jit(layer), jax.checkpoint(layer, policy=jcc.convs_saveable)]
)
def test_a_block_opts_out_with_its_gradients(inner):
    left = jcc.disabled()(lambda x, w: inner(x, w))
    assert counts(jcc.accelerate(step(left))) == (3, 3)
    jcc.install()
    assert counts(step(left)) == (3, 3)
    assert counts(jcc.disabled()(step(jcc.accelerate(layer))))[1] >= 3


def test_a_program_with_nothing_to_gain_stays_as_it_is():
    def statistics(x, w):
        with set_xla_metadata(mine="kept"):
            x = x + 1
        return jax.nn.softmax(x).var((0, 1, 2)) @ w[0, 0]

    plain = lower_for_cuda(statistics, X, W)
    jcc.install()
    assert lower_for_cuda(statistics, X, W) == plain


def test_explain_names_the_users_metadata_as_what_hides_a_layer():
    def tagged(x, w):
        with set_xla_metadata(mine="kept"):
            return layer(x, w)

    jcc.install()
    assert not handler_calls(tagged, X, W)
    (miss,) = jcc.explain(tagged, X, W).missed
    assert "set_xla_metadata" in miss.advice


def test_an_export_needs_no_edit_and_nothing_of_ours():
    jcc.install(compute_dtype="bfloat16")
    text = jax.export.export(jax.jit(step()), platforms=["cuda"])(X, W).mlir_module()
    assert "@jax_cudnn_conv" not in text
    assert "frontend_attributes" not in text
    assert "bf16" not in text


def test_compare_keeps_its_plain_run_plain(rng):
    jcc.install()
    with on_cpu():
        arrays = normal(rng, (2, 6, 6, 16)), normal(rng, (3, 3, 16, 16))
        report = jcc.compare(partial(layer), *arrays)
    assert report.agrees
    assert not report.notes
