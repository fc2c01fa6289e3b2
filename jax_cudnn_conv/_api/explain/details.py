"""Every layer and pass of a function, as a table for a terminal or a notebook."""

import collections
import dataclasses
import html
import re
import textwrap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ..page import COLUMNS, shortened
from .records import Convolution, Neighbour, format_bytes, total_flops, total_microseconds

_TEXT_COLUMNS = 56
_ORDER = ("fprop", "dgrad", "wgrad", "lax")
_HEADER = ("layer and pass", "runs", "us", "share")
_Entry = TypeVar("_Entry")


class _Row(NamedTuple):
    text: str
    figures: tuple[str, str, str]
    notes: Sequence[str] = ()
    is_pass: bool = False


def _grouped(entries: Iterable[_Entry], key: Callable[[_Entry], Hashable]) -> list[list[_Entry]]:
    groups: dict[Hashable, list[_Entry]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    return list(groups.values())


def _label(entries: Iterable[Convolution | Neighbour]) -> str:
    first, *others = dict.fromkeys(entry.label for entry in entries)
    return f"{first} and {len(others)} more" if others else first


def _without_place(entry: Convolution) -> Convolution:
    return dataclasses.replace(entry, name="", source="", repeats=1, launches=0)


def _summary(entry: Convolution) -> str:
    plan = entry.on_cuda
    if not plan.dtypes:
        return f"{entry.pass_:5}  {entry.runs_on}"
    return f"{entry.pass_:5}  {entry.runs_on}, workspace {format_bytes(plan.workspace_bytes)}"


def _wrapped(text: str, indent: int) -> list[str]:
    """A shape stays on one line, and with its name."""
    glued = re.sub(r"(low padding=)?\([-\d, ]*\)", lambda found: found[0].replace(" ", "\0"), text)
    margin = " " * indent
    lines = textwrap.wrap(glued, COLUMNS, initial_indent=margin, subsequent_indent=margin + "  ")
    return [line.replace("\0", " ") for line in lines]


class Details:
    """Equal layers are grouped."""

    def __init__(self, passes: Sequence[Convolution], neighbours: Sequence[Neighbour]) -> None:
        self._passes, self._neighbours = passes, neighbours
        self._microseconds = total_microseconds(passes)

    def _figures(self, entries: Sequence[Convolution]) -> tuple[str, str, str]:
        runs, time = str(sum(entry.repeats for entry in entries)), total_microseconds(entries)
        if not time:
            return runs, "-", "-"
        mark = "~" if any(entry.estimated for entry in entries) else ""
        return runs, f"{mark}{time:.0f}", f"{time / self._microseconds:.0%}"

    def _rows(self) -> Iterator[_Row]:
        for layer in _grouped(self._passes, lambda entry: (entry.dtype, entry.shapes)):
            others = len({entry.label for entry in layer}) > 1
            yield _Row(
                _label(layer),
                ("", *self._figures(layer)[1:]),
                [f"{layer[0].dtype} {layer[0].shapes}"],
            )
            passes = collections.Counter(entry.pass_ for entry in layer)
            for equal in _grouped(
                sorted(layer, key=lambda e: _ORDER.index(e.pass_)), _without_place
            ):
                entry = equal[0]
                notes = [note for note in (entry.on_cuda.reason, *entry.notes()) if note]
                # Of a layer's group, say which are meant if they differ in more than their pass.
                if others and passes[entry.pass_] > len(equal):
                    notes.insert(0, "in " + ", ".join(dict.fromkeys(e.label for e in equal)))
                yield _Row(_summary(entry), self._figures(equal), notes, is_pass=True)
        flops = total_flops(self._passes)
        yield _Row(f"total, {flops / 1e9:.4g} GFLOP", self._figures(self._passes))
        for alike in _grouped(self._neighbours, str):
            yield _Row(_label(alike), (str(len(alike)), "", ""), [str(alike[0])])

    def _footnotes(self) -> Iterator[str]:
        if elsewhere := next((e for e in self._passes if not e.on_gpu and e.pass_ != "lax"), None):
            yield "This is what a program for CUDA would do."
            yield f"Here XLA runs them all: {elsewhere.reason}."
        if any(entry.estimated for entry in self._passes):
            yield "~ Not all measured, but from a rough model of an H200."
        if any(
            entry.microseconds is None and entry.on_cuda.route != "zeros" for entry in self._passes
        ):
            yield "- Not timed, and not in the total time."

    def __repr__(self) -> str:
        if not self._passes and not self._neighbours:
            return "no convolutions"

        def line(text: str, runs: str, time: str, share: str) -> str:
            text = shortened(text, _TEXT_COLUMNS)
            return f"{text:{_TEXT_COLUMNS}}{runs:>7}{time:>10}{share:>7}".rstrip()

        lines = [line(*_HEADER)]
        for row in self._rows():
            lines += (
                [line("  " + row.text, *row.figures)]
                if row.is_pass
                else ["", line(row.text, *row.figures)]
            )
            lines += [
                part for note in row.notes for part in _wrapped(note, 9 if row.is_pass else 2)
            ]
        return "\n".join(lines + [part for note in self._footnotes() for part in _wrapped(note, 0)])

    def _repr_html_(self) -> str:
        if not self._passes and not self._neighbours:
            return f"<p>{self!r}</p>"

        def tr(row: _Row, tag: str) -> str:
            text = html.escape(row.text)
            first = text if row.is_pass else f"<b>{text}</b>"
            first += "".join(f"<br><small>{html.escape(note)}</small>" for note in row.notes)
            style = f"text-align:left;padding-left:{2 if row.is_pass else 0.5}em"
            figures = "".join(f"<{tag}>{figure}</{tag}>" for figure in row.figures)
            return f'<tr><{tag} style="{style}">{first}</{tag}>{figures}</tr>\n'

        head = tr(_Row(_HEADER[0], _HEADER[1:]), "th")
        body = "".join(tr(row, "td") for row in self._rows())
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._footnotes())
        return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>{notes}"
