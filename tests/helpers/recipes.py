"""Asks for our kernels' recipes, and checks them without a GPU."""

import numpy as np

from jax_cudnn_conv._native import hooks

from .emulator import emulate
from .handler_model import (
    RESULT,
    attributes_of,
    compute,
    dtype_of,
    operand_roles,
    result_dtype,
    stored_shape,
)
from .support import assert_close, normal

SLOTS = ("x", "w", "y", "bias", "residual")


def kernels(case, pass_, dtype, multiprocessors=132, family=None, **changes):
    """The attributes, and one family's recipes, or else those of the portable specialists."""
    attributes = attributes_of(case, pass_, dtype, **{"outputs_last": 1} | changes)
    families = [family] if family else ["depthwise", "narrow"]
    recipes = hooks.kernel_recipes(attributes, multiprocessors)
    return attributes, [recipe for recipe in recipes if recipe["family"] in families]


def by_kind(proposed):
    """Each family's kernels, with the sweeps apart from the unrolled ones."""
    kinds = {}
    for recipe in proposed:
        kinds.setdefault((recipe["family"], "sweep" in recipe["name"]), []).append(recipe)
    return list(kinds.values())


def check_compiles(kernel, architecture):
    image = hooks.compile(kernel["main"], kernel["files"], architecture)
    assert image.startswith(b"\x7fELF")
    assert [
        launch for launch in kernel["launches"] if launch["function"].encode() not in image
    ] == []


def operands_and_result(rng, attributes):
    """Random ones, and what they should give, in float64."""
    operands = [
        normal(rng, stored_shape(attributes, role), dtype_of(attributes, role))
        for role in operand_roles(attributes)
    ]
    # Sums of about 1, so that an activation does not flatten them.
    if attributes["pass"] != "wgrad":
        index = operand_roles(attributes).index("w")
        w = operands[index]
        operands[index] = (w / np.sqrt(np.prod(attributes["w"][1:]))).astype(w.dtype)
    return operands, compute(attributes | {"result_dtype": "float64"}, *operands)


def run_on_the_cpu(folder, attributes, recipe, operands):
    role = RESULT[attributes["pass"]]
    tensors = dict(zip(map(SLOTS.index, operand_roles(attributes)), operands, strict=True))
    tensors[SLOTS.index(role)] = np.zeros(stored_shape(attributes, role), result_dtype(attributes))
    folder = folder / recipe["name"].replace("/", "_")
    return emulate(folder, recipe, tensors, SLOTS.index(role))[0]


def check_on_the_cpu(tmp_path, rng, attributes, proposed):
    assert proposed
    operands, expected = operands_and_result(rng, attributes)
    for kind in by_kind(proposed):
        recipe = kind[rng.integers(len(kind))]
        assert_close(run_on_the_cpu(tmp_path, attributes, recipe, operands), expected)
