"""Reads the command line's values as people type or paste them, and refuses what is ambiguous."""

import ast
import re
import unicodedata
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._api.activations import ALIASES, NAMES
from .._conv.plan import NATIVE_DTYPES
from .._conv.problem import Shape
from .._runtime.options import COMPUTE_DTYPES

_NUMBER = r"[-+]?[0-9]+(?:_[0-9]+)*"
_SEPARATORS = {"x": "x", "\N{MULTIPLICATION SIGN}": "x", "*": "x", ",": ",", ";": ";", "": " "}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def _plain(text: str) -> str:
    """Removes the wide characters, odd spaces and quotes that pasting brings."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    return text.strip().strip("'\"").strip().lower()


def _items(text: str, item: str, expected: str) -> list[str]:
    """Splits a list with one kind of separator, perhaps in brackets."""
    inner = re.sub(r"^torch\.size\((.*)\)$", r"\1", _plain(text))
    if inner[:1] + inner[-1:] in ("()", "[]"):
        inner = inner[1:-1]
    before, *parts = re.split(f"({item})", inner.strip().removesuffix(","))
    after = parts.pop() if parts else ""
    gaps = {_SEPARATORS.get(gap.strip()) if gap else None for gap in parts[1::2]}
    if not parts or before or after.strip() or None in gaps:
        raise ArgumentTypeError(f"expected {expected}, not {text!r}")
    if len(gaps) > 1:
        raise ArgumentTypeError(
            f"{text!r} mixes separators, so some may be marks for thousands. Use commas alone"
        )
    items = parts[::2]
    if grouped := [number for number in items if re.fullmatch(r"0[0-9]+", number)]:
        raise ArgumentTypeError(
            f"{grouped[0]!r} in {text!r} looks like the end of a longer number. Write that in one"
        )
    return items


def shape(text: str) -> Shape:
    expected = "sizes above 0, like 8,32,32,64"
    sizes = tuple(map(int, _items(text, _NUMBER, expected)))
    if min(sizes) < 1:
        raise ArgumentTypeError(f"expected {expected}, not {text!r}")
    return sizes


def per_axis(text: str) -> int | Shape:
    first, *others = map(int, _items(text, _NUMBER, "2, say, or 2,1 for each axis"))
    return (first, *others) if others else first


def padding(text: str) -> Any:
    """The library itself checks a name, and the number of axes."""
    plain = _plain(text)
    if re.fullmatch(r"[a-z][a-z_ -]*", plain):
        return re.sub(r"[ -]+", "_", plain).upper()
    expected = "a name, a number, or low:high for each axis as in 0:1,0:1"
    if re.fullmatch(r"[(\[].*[(\[][-0-9, ()\[\]]*", plain):  # Pairs, as lax takes them.
        try:
            return list(ast.literal_eval(plain))
        except (SyntaxError, TypeError, ValueError):
            raise ArgumentTypeError(f"expected {expected}, not {text!r}") from None
    axes = [a.split(":") for a in _items(text, rf"{_NUMBER}(?:\s*:\s*{_NUMBER})?", expected)]
    if [len(ends) for ends in axes] == [1]:
        return int(axes[0][0])
    return [(int(ends[0]), int(ends[-1])) for ends in axes]


def byte_count(text: str) -> int:
    match = re.fullmatch(r"([0-9][0-9_]*(?:\.[0-9]{1,2})?)\s*(?:([kmg]i?)b|b)?", _plain(text))
    if not match or ("." in match[1] and not match[2]):
        raise ArgumentTypeError(f"expected bytes, like 65536, 64MB or 1.5GiB, not {text!r}")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def at_least(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch(_NUMBER, plain := _plain(text)) or int(plain) < least:
            raise ArgumentTypeError(f"expected a whole number of {least} or more, not {text!r}")
        return int(plain)

    return read


def minutes(text: str) -> float:
    """Three digits after the mark could be thousands."""
    match = re.fullmatch(r"([0-9]+|[0-9]*[.,][0-9]{1,2})\s*(?:m|mins?|minutes?)?", _plain(text))
    if not match or not (count := float(match[1].replace(",", "."))):
        raise ArgumentTypeError(f"expected minutes above 0, like 3 or 0.5, not {text!r}")
    return count


def engine(text: str) -> str:
    """Every name that the tuner prints is in lower case."""
    return _plain(text)


def one_of(names: Iterable[str], others: Mapping[str, str] | None = None) -> Callable[[str], str]:
    """Takes any letter case, marks between words and a module in front, as in `nn.LeakyReLU`."""

    def bare(text: str) -> str:
        return re.sub(r"[\s_-]|\(\)$|^(?:[a-z]+\.)+", "", _plain(text))

    known = {bare(spelling): name for spelling, name in (others or {}).items()}
    known |= {bare(name): name for name in names}

    def read(text: str) -> str:
        if bare(text) not in known:
            raise ArgumentTypeError(f"expected one of {', '.join(names)}, not {text!r}")
        return known[bare(text)]

    return read


# "float" is left out: it has 32 bits in PyTorch and 64 in NumPy.
dtype = one_of(
    NATIVE_DTYPES,
    {f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)}
    | {"bf16": "bfloat16", "half": "float16", "single": "float32", "double": "float64"},
)
layout = one_of(
    ("NHWC", "NCHW"),
    dict.fromkeys(("NWC", "NLC", "NDHWC", "channels_last"), "NHWC")
    | dict.fromkeys(("NCW", "NCL", "NCDHW", "channels_first"), "NCHW"),
)
activation = one_of(NAMES, ALIASES)
precision = one_of(("default", "highest"), {"float32": "highest"})
compute_dtype = one_of(dict.fromkeys(COMPUTE_DTYPES.values()), COMPUTE_DTYPES)
fallback = one_of(("allow", "error"))
