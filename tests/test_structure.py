"""The check of includes, what editors see of the public functions, and what a wheel holds."""

import ast
import importlib.metadata
import inspect
import typing

import pytest

import jax_cudnn_conv as jcc
from scripts.check_includes import find_faults


@pytest.mark.parametrize(
    ("file", "included", "is_allowed"),
    [
        ("conv/narrow/a.cc", "runtime/b.h", True),
        ("conv/a.cc", "conv/narrow/b.h", True),
        ("conv/narrow/a.cc", "conv/tiling/b.cuh", True),
        ("python/a.cc", "region/b.h", True),
        ("runtime/disk/a.cc", "conv/b.h", False),
        ("jit/a.cc", "runtime/b.h", False),
        ("region/a.cc", "conv/b.h", False),
        ("conv/narrow/a.cc", "conv/dense/b.h", False),
    ],
)
def test_includes_point_down(tmp_path, file, included, is_allowed):
    for name, text in (file, f'#include "{included}"\n'), (included, ""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    expected = [] if is_allowed else [f"{file} must not include {included}"]
    assert list(find_faults(tmp_path)) == expected


@pytest.mark.parametrize("name", jcc.__all__)
def test_a_public_function_is_a_plain_annotated_def(name):
    function = inspect.unwrap(getattr(jcc, name))
    module = ast.parse(inspect.getsource(inspect.getmodule(function)))
    assert name in [node.name for node in module.body if isinstance(node, ast.FunctionDef)]
    assert {*typing.get_type_hints(function)} == {*inspect.signature(function).parameters, "return"}


def test_the_package_carries_the_licences_of_what_is_compiled_into_it():
    installed = list(importlib.metadata.distributions(name="jax_cudnn_conv"))
    if not installed:
        pytest.skip("it was built in place")
    texts = {
        "/".join(f.parts[2:]): f.read_text() for f in installed[0].files if "licenses" in f.parts
    }
    assert "Apache License" in texts["cudnn-frontend/LICENSE.txt"]
    assert "NVIDIA" in texts["cudnn-frontend/NOTICE"]
    for name in "nanobind/LICENSE", "nlohmann-json/LICENSE.MIT", "robin-map/LICENSE":
        assert "Copyright" in texts[name]
