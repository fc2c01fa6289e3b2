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
from .handler_model import RESULT, operand_roles, stored_shape
from .region_model import lines_of, run_region
from .support import on_gpu

POLICY = {"deterministic": 0, "autotune": 1, "engine": "auto", "workspace_bytes": 64 << 20}
FIRST_OPERAND, SECOND_STORE, FIRST_SUM, SECOND_PIECES = 3, 13, 14, 20  # Their slots.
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
    shape = stored_shape(attributes, role) if role else tuple(attributes["shape"])
    first, names = "xwy".index(role or "x"), [words[0] for words in lines_of(attributes)]
    stores, sums = counts or (names.count("store"), names.count("sum") + 3 * names.count("moments"))
    whole = np.zeros(shape, jnp.dtype(attributes["dtype"]))
    rows = attributes.get("tally_rows") or attributes.get("sum_rows", 1)
    results = dict.fromkeys((first, SECOND_STORE)[: 1 if role == "w" else stores], whole)
    if "windows" in attributes or "halos" in attributes or "pack" in names:
        with np.errstate(all="ignore"):
            like = run_region(attributes, shape, whole.dtype, None, operands)
        results = dict(zip(results, like, strict=False))
    results |= dict.fromkeys(range(FIRST_SUM, FIRST_SUM + sums), np.zeros((rows, shape[-1]), "f"))
    slots = ["xwy".index(name) for name in operand_roles(attributes)[:2]] if role else []
    slots += range(FIRST_OPERAND, FIRST_OPERAND + len(operands) - len(slots))
    operands = _in_pieces(attributes, dict(zip(slots, operands, strict=True)))
    results = _in_pieces(attributes, results)
    if where == "gpu":
        attributes = attributes | (
            {"engine": recipe["name"]} if role or "cells" in recipe["name"] else {}
        )
        types = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in results.values()]
        types.append(jax.ShapeDtypeStruct((attributes["workspace_bytes"],), "uint8"))
        call = jax.ffi.ffi_call(CONVOLUTION if role else SEPARATE_TARGET, types)
        encoded = {name: encode(value) for name, value in attributes.items()}
        arrays = [*jax.device_get(call(*operands.values(), **encoded)[:-1])]
    else:
        given = {first: source.astype(whole.dtype)} if role and recipe["family"] == "region" else {}
        arrays = emulate(folder, recipe, operands | results | given, *results, kept=given)
    if SECOND_PIECES + first in results:
        arrays[0] = np.concatenate([arrays[0], arrays.pop()], -1)
    return arrays


def _in_pieces(attributes, tensors):
    """The buffers by slot, in the order of the call."""
    tensors = dict(tensors)
    cuts = zip(attributes.get("piece_slots", ()), attributes.get("first_channels", ()), strict=True)
    for slot, first in cuts:
        if slot in tensors:
            tensors[slot], tensors[SECOND_PIECES + slot] = np.split(tensors[slot], [first], -1)
    return tensors
