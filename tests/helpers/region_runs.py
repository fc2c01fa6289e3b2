"""Runs a call that has a region: its kernel's source on the CPU, or the handler on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cudnn_conv._conv.attributes import TARGET as CONVOLUTION
from jax_cudnn_conv._native import hooks
from jax_cudnn_conv._region.select import SEPARATE_TARGET
from jax_cudnn_conv._runtime.custom_call import encode

from .emulator import emulate
from .handler_model import RESULT, operand_roles
from .region_model import lines_of
from .support import on_gpu

POLICY = {"deterministic": 0, "autotune": 1, "engine": "auto", "workspace_bytes": 64 << 20}
FIRST_OPERAND, SECOND_STORE, FIRST_SUM = 3, 13, 14  # Their slots.
everywhere = pytest.mark.parametrize(
    "where", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)]
)


def recipes_of(attributes, family, multiprocessors):
    """On a GPU, they are those for that GPU."""
    count = jax.devices()[0].core_count if on_gpu() else multiprocessors
    return [
        recipe for recipe in hooks.kernel_recipes(attributes, count) if recipe["family"] == family
    ]


def run_call(folder, where, attributes, recipe, operands, source=None, counts=None):
    """Returns the results. `counts` says how many are stores and sums, if no region does. The
    separate kernel finds a pass's result, `source`, where its first store goes."""
    role = RESULT.get(attributes.get("pass"))
    shape, first = tuple(attributes[role or "shape"]), "xwy".index(role or "x")
    names = [words[0] for words in lines_of(attributes)]
    stores, sums = counts or (names.count("store"), names.count("sum") + 3 * names.count("moments"))
    whole = np.zeros(shape, jnp.dtype(attributes["dtype"]))
    small = np.zeros((attributes.get("tally_rows") or attributes["sum_rows"], shape[-1]), "f")
    results = dict.fromkeys((first, SECOND_STORE)[:stores], whole)
    results |= dict.fromkeys(range(FIRST_SUM, FIRST_SUM + sums), small)
    if where == "gpu":
        attributes = attributes | ({"engine": recipe["name"]} if role else {})
        types = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in results.values()]
        types.append(jax.ShapeDtypeStruct((attributes["workspace_bytes"],), "uint8"))
        call = jax.ffi.ffi_call(CONVOLUTION if role else SEPARATE_TARGET, types)
        return jax.device_get(call(*operands, **{k: encode(v) for k, v in attributes.items()})[:-1])
    slots = ["xwy".index(name) for name in operand_roles(attributes)[:2]] if role else []
    slots += range(FIRST_OPERAND, FIRST_OPERAND + len(operands) - len(slots))
    given = {first: source.astype(whole.dtype)} if role and recipe["family"] == "region" else {}
    tensors = dict(zip(slots, operands, strict=True)) | results | given
    return emulate(folder, recipe, tensors, *results, kept=given)
