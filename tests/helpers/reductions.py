"""Drawn reductions as the handler's attributes, and what they mean, in NumPy and float64."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_conv._fusion.activations import NAMES

from .support import ACTIVATIONS, normal, on_cpu

INPUT, COEFFICIENTS, OUTPUT, SUMS, REMAINDER = 5, (6, 7, 8), 9, (10, 11), 6  # Their slots.


def draw_reduction(rng, is_gradient, rows, input_dtype):
    if not is_gradient:
        return {"tally": "moments", "tally_rows": rows}
    reads_output = int(rng.random() < 0.35)
    names = ["relu", "relu6", "leaky_relu"] if reads_output else ["none", "relu", "silu", *NAMES]
    return {
        "tally": "gradient", "tally_rows": rows, "input_dtype": input_dtype,
        "gate": str(rng.choice(names)), "gate_slope": 0.375, "reads_output": reads_output,
    }  # fmt: skip


def known_operands(rng, reduction, shape, dtype):
    """By slot, in the order of a call."""
    if reduction["tally"] == "moments":
        return {}
    known = {
        INPUT: (2 * normal(rng, shape)).astype(jnp.dtype(reduction["input_dtype"])),
        **{slot: normal(rng, (reduction["tally_rows"], shape[-1])) for slot in COEFFICIENTS},
    }
    return known | (
        {OUTPUT: (4 * normal(rng, shape)).astype(jnp.dtype(dtype))}
        if reduction["reads_output"]
        else {}
    )


def _in_rows(reduction, array):
    return np.float64(array).reshape(reduction["tally_rows"], -1, array.shape[-1])


def times_derivative(reduction, values, known):
    if not known or (name := reduction["gate"]) == "none":
        return values
    centre, scale, shift = (np.float64(known[slot])[:, None] for slot in COEFFICIENTS)
    z = (_in_rows(reduction, known[INPUT]) - centre) * scale + shift
    z = np.float64(known[OUTPUT]) if OUTPUT in known else z.reshape(values.shape)
    sloped = lambda z: getattr(jax.nn, name)(z, reduction["gate_slope"])  # noqa: E731
    with on_cpu(), jax.enable_x64(True):
        function = sloped if name in ("leaky_relu", "elu") else ACTIVATIONS[name]
        return np.asarray(jax.jvp(function, (z,), (np.float64(values),))[1])


def check_sums(reduction, sums, values, known):
    """Of the values as they were stored, and so to the digits of float32."""
    values = _in_rows(reduction, values)
    if known:
        centre = known[COEFFICIENTS[0]][:, None]
        terms = [values, values * (_in_rows(reduction, known[INPUT]) - centre)]
        for got, term in zip(sums, terms, strict=True):
            assert np.all(np.abs(got - term.sum(1)) <= 2e-5 * np.abs(term).sum(1) + 1e-5)
        return
    np.testing.assert_allclose(
        sums[0], values.mean(1), 2e-7, 1e-5 * values.std(1).max(), equal_nan=False
    )
    np.testing.assert_allclose(sums[1], values.var(1), 1e-4, 1e-9, equal_nan=False)
