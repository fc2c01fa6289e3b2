"""The native module's own checks, which need no GPU."""

import re
import subprocess
import sys
from functools import partial
from importlib import resources

import jax.numpy as jnp
import numpy as np
import pytest

from jax_cudnn_conv import _native
from jax_cudnn_conv._api.activations import NAMES
from jax_cudnn_conv._native import hooks

from ..helpers.handler_model import (
    WIDENED,
    attributes_of,
    compute,
    dtype_of,
    epilogue_of,
    operand_roles,
    plan_report,
    stored_shape,
)
from ..helpers.reference import Conv

VALID = attributes_of(Conv((2, 9, 4), (3, 2, 6), (2,), ((0, 1),), groups=2), "fprop", "float32")


STACK = {"members": 4, "lanes": 2, "workspace_bytes": 512}
FUSED = epilogue_of("relu", True)
WIDE = WIDENED | {"pass": "wgrad", "dtype": "float16"}


def test_the_stub_declares_every_function():
    stub = (resources.files("jax_cudnn_conv") / "_native.pyi").read_text()
    defined = {name for name in dir(_native) if not name.startswith("_")} - {"hooks"}
    assert set(re.findall(r"^def (\w+)", stub, re.M)) == defined


@pytest.mark.parametrize("change", [{"version": 4}, STACK, FUSED, WIDE])
def test_a_valid_request_that_never_ran_has_no_plan(change):
    assert plan_report(VALID | change) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "has version 99"),
        ({"version": 3}, "has version 3, but this library reads 4 to"),
        (STACK | {"members": 0}, "members must be"),
        (STACK | {"lanes": 5, "members": 9}, "1 to 4 lanes"),
        (STACK | {"workspace_bytes": 100}, "must be aligned"),
        (STACK | {"dtype": "float16"}, "must be aligned"),
        (FUSED | {"activation": "mish"}, "unknown activation 'mish'"),
        (FUSED | {"slope": float("nan")}, "slope must be finite"),
        (FUSED | {"pass": "wgrad"}, "takes no region"),
        (WIDE | {"outputs_last": 0}, "must have its outputs last"),
        (WIDE | {"result_dtype": "float64"}, "only 16-bit operands"),
        (FUSED | {"bias_dtype": "int16"}, "unknown dtype 'int16'"),
        ({"pass": "sideways"}, "unknown pass 'sideways'"),
        ({"dtype": "int16"}, "unknown dtype 'int16'"),
        ({"strides": []}, "1 to 3 spatial axes"),
        ({"strides": [0]}, "strides must be 1 numbers from 1"),
        ({"pad_low": [-1]}, "low padding must be"),
        ({"w": [6, 3]}, "w's shape must be 3 numbers"),
        ({"x": [2, 2**31, 4]}, "x's shape must be"),
        ({"w": [6, 3, 3]}, "divide into groups"),
        ({"y": [2, 5, 6]}, r"fprop of float32 x\(2, 9, 4\).*y's size must follow"),
    ],
)
def test_malformed_requests_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        plan_report(VALID | change)


def passes_reference_check(attributes, spoil=lambda result: result, **changes):
    def engine(*patterns):
        operands = (
            np.resize(
                np.frombuffer(pattern, dtype_of(attributes, role)), stored_shape(attributes, role)
            )
            for pattern, role in zip(patterns, operand_roles(attributes), strict=True)
        )
        return [spoil(compute(attributes | changes, *operands)).tobytes()]

    return hooks.passes_reference_check(attributes, engine)


@pytest.mark.parametrize(("dtype", "pass_"), [("float16", "fprop"), ("bfloat16", "dgrad")])
@pytest.mark.parametrize("name", NAMES)
def test_the_tuners_check_covers_the_epilogue(name, dtype, pass_):
    attributes = attributes_of(
        Conv((3, 40, 16), (2, 16, 24)), pass_, dtype, **epilogue_of(name, True)
    )
    assert passes_reference_check(attributes)
    assert passes_reference_check(attributes | {"bias_rows": 3})
    assert not passes_reference_check(attributes, activation="none")
    assert not passes_reference_check(
        attributes, lambda result: np.where(np.isnan(result), 0, result).astype(result.dtype)
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("pass_", ["fprop", "dgrad", "wgrad"])
@pytest.mark.parametrize(
    "case",
    [
        Conv((3, 40, 64), (4, 64, 80), (3,), ((5, 1),), (2,)),
        Conv((2, 30, 28, 12), (3, 2, 4, 6), (2, 1), ((1, 0), (1, 2)), (1, 3), groups=3),
        Conv((2, 5, 6, 7, 2), (3, 2, 1, 1, 4), (1, 2, 3), ((2, 1), (2, 1), (0, 0)), groups=2),
    ],
)
@pytest.mark.parametrize("outputs_last", [0, 1])
def test_the_tuners_check_tells_right_from_wrong(case, pass_, dtype, outputs_last):
    attributes = attributes_of(case, pass_, dtype, outputs_last=outputs_last)

    passes = partial(passes_reference_check, attributes)

    def leave_last_unwritten(result):
        result.flat[-1] = np.nan
        return result

    assert passes()
    assert not passes(leave_last_unwritten)
    assert not passes(pad_low=attributes["pad_high"], pad_high=attributes["pad_low"])


def test_the_tuners_check_reads_a_float32_result_of_16_bit_operands():
    attributes = attributes_of(Conv((3, 40, 8), (4, 8, 16)), "wgrad", "bfloat16", **WIDENED)
    assert passes_reference_check(attributes)
    assert not passes_reference_check(attributes, np.negative)


@pytest.mark.parametrize("pass_", ["fprop", "dgrad"])
def test_the_tuners_check_sees_a_float32_result_that_was_rounded_on_the_way(pass_):
    attributes = attributes_of(Conv((3, 40, 64), (4, 64, 64)), pass_, "bfloat16", **WIDENED)
    assert passes_reference_check(attributes)
    assert not passes_reference_check(attributes, lambda y: y.astype(jnp.bfloat16).astype(y.dtype))


def test_the_tuners_check_gives_each_term_its_own_dtype():
    mixed = epilogue_of("relu", True) | {"bias_dtype": "float32"}
    assert passes_reference_check(
        attributes_of(Conv((3, 40, 8), (4, 8, 16)), "fprop", "float16", **mixed)
    )


def test_xla_accepts_the_handler_and_gets_its_errors_as_statuses():
    """Registers the handler for the CPU, in a process of its own, to run its first stage."""
    script = """
import jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.devices()
from jax_cudnn_conv import _native
jax.ffi.register_ffi_type("site", _native.handler_state_type())
jax.ffi.register_ffi_target("probe", _native.handlers()["jax_cudnn_conv"])
x = np.ones(3, "f")
jax.ffi.ffi_call("probe", (x, x))(x, x, version=np.int64(99))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "INVALID_ARGUMENT: jax_cudnn_conv: the call has version 99" in result.stderr
