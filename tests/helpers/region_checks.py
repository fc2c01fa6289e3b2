"""Holds a region's results against NumPy's, and NumPy's against the tuner's reference check."""

import jax.numpy as jnp
import numpy as np

from jax_cudnn_conv._native import hooks

from .handler_model import compute, operand_roles, stored_shape
from .region_model import lines_of, operand_types, run_region
from .support import TOLERANCE


def check(attributes, shape, dtype, source, operands, results, noise=0.0):
    """`noise` is how far a pass's result may be off. An engine may also store that first."""
    stores = sum(words[0] == "store" for words in lines_of(attributes))

    def expect(source):
        """What follows a store is of the very numbers that were stored."""
        given = results[:stores]
        return [
            np.float64(a) for a in run_region(attributes, shape, dtype, source, operands, np, given)
        ]

    step = 0 if source is None else noise + jnp.finfo(dtype).eps * abs(source)
    expected, *others = (expect(None if source is None else source + s * step) for s in (0, 1, -1))
    count = np.prod(shape[:-1]) / attributes["sum_rows"]
    kinds = [k for w in lines_of(attributes) for k in {"sum": "s", "moments": "mvr"}.get(w[0], "")]
    for i, (got, kind) in enumerate(zip(results, [""] * stores + kinds, strict=True)):
        want = expected[i]
        slack = 2 * np.maximum(*(abs(other[i] - want) for other in others))
        if kind:  # A sum's terms may err to either side, which `slack` would let cancel.
            scale = count if kind == "s" else 1
            rough = np.any(slack) * 8 * (noise + jnp.finfo(dtype).eps) / count**0.5
            bound = (1e-5 + rough) * (abs(want) + scale) + slack
        else:
            bound = TOLERANCE[dtype] * (abs(want) + 1) + slack
        error = abs(np.float64(got).reshape(want.shape) - want)
        assert np.all(error <= bound), (i, kind, np.max(error / bound))


def passes_the_tuners_check(attributes, spoil=lambda results: results):
    has_pass, dtype = "pass" in attributes, attributes["dtype"]
    shape = tuple(attributes[{"fprop": "y", "dgrad": "x"}.get(attributes.get("pass"), "shape")])
    roles = operand_roles(attributes) if has_pass else []
    types = [(stored_shape(attributes, role), jnp.dtype(dtype)) for role in roles]
    types += operand_types(attributes, shape)

    def run(*patterns):
        arrays = [
            np.resize(np.frombuffer(p, d), s) for p, (s, d) in zip(patterns, types, strict=True)
        ]
        plain = attributes | {"result_dtype": "float64"}
        source = compute(plain, *arrays[:2]) if has_pass else None
        with np.errstate(all="ignore"):
            results = run_region(attributes, shape, dtype, source, arrays[len(roles) :])
        return [
            (a if a.dtype.name in (dtype, "int8") else np.float32(a)).tobytes()
            for a in spoil(results)
        ]

    return hooks.passes_reference_check(attributes, run)
