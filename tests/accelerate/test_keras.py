"""Keras 3, whose models keep their variables in objects."""

import os

import jax
import numpy as np
import pytest

from jax_cudnn_conv import accelerate, explain

from ..helpers.support import normal


@pytest.fixture
def model():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers.Conv1D(16, 3), keras.layers.BatchNormalization()
    return keras.Sequential([keras.Input((20, 16)), *layers])


def test_fit_runs_its_passes_through_the_handler(model, rng, calls):
    model.stateless_call = accelerate(model.stateless_call)
    model.compile("sgd", "mse")
    model.fit(normal(rng, (4, 20, 16)), normal(rng, (4, 18, 16)), verbose=0)
    jax.effects_barrier()
    assert {call["pass"] for call in calls if "pass" in call} == {"fprop", "wgrad"}


def test_explain_leaves_the_running_averages_as_they_were(model, rng):
    before = model.get_weights()
    assert len(explain(accelerate(model), normal(rng, (4, 20, 16)), training=True)) == 1
    np.testing.assert_equal(model.get_weights(), before)
