"""What the handler's attributes mean, in terms of the reference, for tests without a GPU."""

import jax.numpy as jnp
import numpy as np

from .reference import Conv

RESULT = {"fprop": "y", "dgrad": "x", "wgrad": "w"}


def operand_roles(attributes):
    return "xwy".replace(RESULT[attributes["pass"]], "")


def stored_shape(attributes, role):
    shape = tuple(attributes[role])
    return (*shape[1:], shape[0]) if role == "w" and attributes["outputs_last"] else shape


def compute(attributes, first, second):
    arrays = {role: np.zeros(stored_shape(attributes, role)) for role in "xwy"}
    arrays |= dict(zip(operand_roles(attributes), (first, second), strict=True))
    assert all(arrays[role].shape == stored_shape(attributes, role) for role in "xwy")
    outputs = -1 if attributes["outputs_last"] else 0
    x, w, y = arrays["x"], np.moveaxis(arrays["w"], outputs, -1), arrays["y"]
    padding = tuple(zip(attributes["pad_low"], attributes["pad_high"], strict=True))
    geometry = (attributes["strides"], padding, attributes["dilation"])
    y, dx, dw = Conv(x.shape, w.shape, *geometry, groups=x.shape[-1] // w.shape[-2]).passes(x, w, y)
    results = {"y": y, "x": dx, "w": np.moveaxis(dw, -1, outputs)}
    return results[RESULT[attributes["pass"]]].astype(jnp.dtype(attributes["dtype"]))


def attributes_of(case, pass_, dtype, **changes):
    """For a case without input dilation or negative padding."""
    return {
        "version": 1, "pass": pass_, "dtype": dtype,
        "x": case.x, "w": (case.w[-1], *case.w[:-1]), "y": case.y,
        "strides": case.strides, "dilation": case.dilation,
        "pad_low": [low for low, _ in case.padding], "pad_high": [high for _, high in case.padding],
        "exact": 0, "outputs_last": 0,
        "autotune": 1, "engine": "auto", "workspace_bytes": 12345,
    } | changes  # fmt: skip
