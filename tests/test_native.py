"""The native module's own checks, which need no GPU."""

import subprocess
import sys

import pytest

from jax_cudnn_conv import _native

VALID = {
    "version": 1, "pass": "fprop", "dtype": "float32",
    "x": [2, 9, 4], "w": [6, 3, 2], "y": [2, 4, 6],
    "strides": [2], "dilation": [1], "pad_low": [0], "pad_high": [1],
    "exact": 0, "autotune": 1, "engine": "auto", "workspace_bytes": 12345,
}  # fmt: skip


def test_a_valid_request_that_never_ran_has_no_plan():
    assert _native.plan_report(0, VALID) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "has version 99"),
        ({"pass": "sideways"}, "unknown pass 'sideways'"),
        ({"dtype": "int8"}, "unknown dtype 'int8'"),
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
        _native.plan_report(0, VALID | change)


def test_xla_accepts_the_handler_and_gets_its_errors_as_statuses():
    """Registers the handler for the CPU, in a process of its own, to run its first stage."""
    script = """
import jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.devices()
from jax_cudnn_conv import _native
jax.ffi.register_ffi_type("site", _native.handler_state_type())
jax.ffi.register_ffi_target("probe", _native.handler_stages())
x = np.ones(3, "f")
jax.ffi.ffi_call("probe", (x, x))(x, x, version=np.int64(99))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "INVALID_ARGUMENT: jax_cudnn_conv: the call has version 99" in result.stderr
