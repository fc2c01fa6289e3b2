"""What the handler's attributes mean, in terms of the reference, for tests without a GPU."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_conv import _native
from jax_cudnn_conv._conv.attributes import TARGET
from jax_cudnn_conv._runtime.custom_call import encode

from .reference import Conv
from .support import ACTIVATIONS, on_cpu

RESULT = {"fprop": "y", "dgrad": "x", "wgrad": "w"}
# For a 16-bit weight gradient with a float32 result.
WIDENED = {"result_dtype": "float32", "outputs_last": 1}


def operand_roles(attributes):
    terms = [name for name in ("bias", "residual") if attributes.get(name)]
    return [*"xwy".replace(RESULT[attributes["pass"]], ""), *terms]


def stored_shape(attributes, role):
    result, rows = tuple(attributes[RESULT[attributes["pass"]]]), attributes.get("bias_rows", 1)
    if role in ("bias", "residual"):
        return result if role == "residual" else (rows,) * (rows > 1) + result[-1:]
    shape = tuple(attributes[role])
    return (*shape[1:], shape[0]) if role == "w" and attributes["outputs_last"] else shape


def finish(attributes, z, terms):
    for term in terms:
        z = z + np.float64(term).reshape(*term.shape[:-1], *[1] * (z.ndim - term.ndim), -1)
    return activate(attributes, z)


def activate(attributes, z):
    name = attributes.get("activation", "none")
    with on_cpu(), jax.enable_x64(True):
        if name in ("leaky_relu", "elu"):
            return np.array(getattr(jax.nn, name)(z, attributes["slope"]))
        return z if name == "none" else np.array(ACTIVATIONS[name](z))


def epilogue_of(activation, residual, bias_rows=1):
    return {
        "bias": 1,
        "bias_rows": bias_rows,
        "residual": int(residual),
        "activation": activation,
        "slope": 0.375,
    }


def compute(attributes, first, second, *terms):
    arrays = {role: np.zeros(stored_shape(attributes, role)) for role in "xwy"}
    arrays |= dict(zip(operand_roles(attributes), (first, second, *terms), strict=True))
    assert all(array.shape == stored_shape(attributes, role) for role, array in arrays.items())
    outputs = -1 if attributes["outputs_last"] else 0
    x, w, y = arrays["x"], np.moveaxis(arrays["w"], outputs, -1), arrays["y"]
    padding = tuple(zip(attributes["pad_low"], attributes["pad_high"], strict=True))
    geometry = (attributes["strides"], padding, attributes["dilation"])
    y, dx, dw = Conv(x.shape, w.shape, *geometry, groups=x.shape[-1] // w.shape[-2]).passes(x, w, y)
    results = {"y": y, "x": dx, "w": np.moveaxis(dw, -1, outputs)}
    return finish(attributes, results[RESULT[attributes["pass"]]], terms).astype(
        result_dtype(attributes)
    )


def result_dtype(attributes):
    return jnp.dtype(attributes.get("result_dtype", attributes["dtype"]))


def dtype_of(attributes, role):
    if role in ("bias", "residual"):
        return jnp.dtype(attributes.get(f"{role}_dtype", result_dtype(attributes)))
    return jnp.dtype(attributes["dtype"])


def plan_report(attributes):
    """Raises unless the real handler would take them."""
    return _native.plan_report(TARGET, 0, attributes)


def call_handler(attributes, *operands):
    """The real one, on a GPU."""
    results = (
        jax.ShapeDtypeStruct(
            stored_shape(attributes, RESULT[attributes["pass"]]), result_dtype(attributes)
        ),
        jax.ShapeDtypeStruct((attributes["workspace_bytes"],), "uint8"),
    )
    encoded = {name: encode(value) for name, value in attributes.items()}
    return np.asarray(jax.ffi.ffi_call(TARGET, results)(*operands, **encoded)[0])


def attributes_of(case, pass_, dtype, **changes):
    """The case must have no input dilation and no negative padding."""
    return {
        "version": 6, "pass": pass_, "dtype": dtype, "result_dtype": dtype,
        "x": case.x, "w": (case.w[-1], *case.w[:-1]), "y": case.y,
        "strides": case.strides, "dilation": case.dilation,
        "pad_low": [low for low, _ in case.padding], "pad_high": [high for _, high in case.padding],
        "exact": 0, "outputs_last": 0, "members": 1, "lanes": 1,
        "bias": 0, "residual": 0, "activation": "none", "slope": 0.0,
        "autotune": 1, "deterministic": 0, "engine": "auto", "workspace_bytes": 12345,
    } | changes  # fmt: skip
