"""Compiles a kernel's source for the CPU, to check its arithmetic without a GPU."""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
MARGIN, SLOTS = 4096, 40
COMPILER = [
    os.environ.get("CXX", "c++"), "-std=c++20", "-fPIC", "-fvisibility=hidden",
    "-fsanitize=alignment,bounds,signed-integer-overflow", "-fsanitize-undefined-trap-on-error",
]  # fmt: skip


@functools.cache
def _precompiled():
    """A folder with the standard headers, which take longer to parse than most kernels."""
    folder = tempfile.TemporaryDirectory()
    header = Path(folder.name) / "standard.h"
    names = ("math.h", "deque", "functional", "map", "vector")
    header.write_text("".join(f"#include <{name}>\n" for name in names))
    subprocess.check_call([*COMPILER, "-x", "c++-header", header, "-o", f"{header}.gch"])
    return folder


def _poison(dtype):
    return -1 if dtype == np.int8 else np.nan


def _written(array):
    return np.count_nonzero(array != -1 if array.dtype == np.int8 else ~np.isnan(array))


def _among_nans(array):
    """A 16-byte aligned copy, in a buffer whose NaNs give away an access out of bounds."""
    buffer = np.full(array.size + 2 * MARGIN + 16, _poison(array.dtype), array.dtype)
    start = MARGIN + -buffer.ctypes.data % 16 // array.itemsize
    inner = buffer[start : start + array.size].reshape(array.shape)
    inner[...] = array
    return inner, buffer


def _tensor_map(layout):
    lists = (layout["sizes"], [layout["width"], *layout["strides"]], layout["box"], layout["steps"])
    fields = ", ".join("{" + ", ".join(map(str, values or [1] * 5)) + "}" for values in lists)
    start = f"static_cast<char*>(tensors[{layout['slot']}].address) + {layout['offset']}"
    return f"TensorMap{{{start}, {fields}, {16 << layout['swizzle']}}}"


def _source_of(launch, splits):
    forms = {
        "address": "tensors[{}]".format,
        "map": _tensor_map,
        "workspace": lambda _: "workspace",
        "splits": lambda times: str(splits * times),
        "number": str,
    }
    arguments = ", ".join(forms[kind](value) for kind, value in launch["arguments"])
    blocks = launch["blocks"] * (splits if launch["is_split"] else 1)
    return f"Launch({blocks}, {launch['threads']}, [&] {{ {launch['function']}({arguments}); }});"


def emulate(folder, recipe, tensors, *result_slots, kept=()):
    """Runs the recipe's launches on `tensors`, which go by slot, and lists the results. Of those,
    only the type counts, unless they are `kept`. `folder` must be new, as a process loads a
    path's library only once."""
    for name, text in recipe["files"].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for stand_in in HERE.glob("*.cuh"):
        shutil.copy(stand_in, folder / "jit/kernels")
    splits = min(recipe["steps"], 2) if recipe["loops"] else recipe["steps"]
    lines = [_source_of(launch, splits) for launch in recipe["launches"]]
    (folder / "launches.inc").write_text(
        "\n".join([f"using namespace {recipe['family']};", *lines])
    )
    macros = {key: recipe["launches"][0][key] for key in ("threads", "shared_bytes")}
    macros["main_file"] = f'"{recipe["main"]}"'
    library = folder / "kernel.so"
    subprocess.check_call(
        [
            *COMPILER, "-shared", "-include", Path(_precompiled().name) / "standard.h",
            f"-I{folder}", *(f"-D{key.upper()}={value}" for key, value in macros.items()),
            HERE / "launch.cc", "-o", library,
        ]
    )  # fmt: skip
    unwritten = {
        slot: np.full_like(tensors[slot], _poison(tensors[slot].dtype), order="C")
        for slot in result_slots
    }
    placed = {slot: _among_nans(a) for slot, a in (tensors | unwritten | dict(kept)).items()}
    floats = (splits * recipe["split_bytes"] + recipe["fixed_bytes"]) // 4
    workspace, around = _among_nans(np.full(floats, np.nan, "float32"))
    addresses = (placed[slot][0].ctypes.data if slot in placed else None for slot in range(SLOTS))
    run = ctypes.CDLL(str(library)).run
    run((ctypes.c_void_p * SLOTS)(*addresses), ctypes.c_void_p(workspace.ctypes.data))
    for array, buffer in (workspace, around), *(placed[slot] for slot in result_slots):
        assert _written(buffer) == _written(array)
    return [placed[slot][0] for slot in result_slots]
