"""A report's paragraphs and tables, as text for a terminal and as HTML for a notebook."""

import html
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

COLUMNS, SUMMARY_LINES = 80, 25
_FIGURE_COLUMNS = 13


def shortened(name: str, room: int) -> str:
    """The end of a name says more than its start."""
    name = name.replace("\n", " ")
    return name if len(name) <= room else "..." + name[3 - room :]


class Paragraph(NamedTuple):
    text: str
    indent: int = 0  # A paragraph that is indented follows the one before without a gap.
    most_lines: int | None = None

    def lines(self) -> list[str]:
        margin = " " * self.indent
        lines = textwrap.wrap(
            self.text, COLUMNS, initial_indent=margin, subsequent_indent=margin,
            max_lines=self.most_lines, placeholder=" ...",
        )  # fmt: skip
        return lines if self.indent else ["", *lines]

    def as_html(self) -> str:
        return f'<p style="margin-left:{self.indent / 2}em">{html.escape(self.text)}</p>'


class Table(NamedTuple):
    rows: Sequence[Sequence[str]]  # The first is the header. Each has a text, and then figures.

    def lines(self) -> list[str]:
        def line(text: str, *figures: str) -> str:
            room = COLUMNS - _FIGURE_COLUMNS * len(figures)
            margin = " " * (len(text) - len(text.lstrip()))
            first = margin + shortened(text.lstrip(), room - len(margin))
            return (first.ljust(room) + "".join(f.rjust(_FIGURE_COLUMNS) for f in figures)).rstrip()

        return ["", *(line(*row) for row in self.rows)]

    def as_html(self) -> str:
        def tr(row: Sequence[str], tag: str) -> str:
            first, *figures = map(html.escape, row)
            style = f"text-align:left;padding-left:{2 if first.startswith(' ') else 0.5}em"
            cells = "".join(f"<{tag}>{figure}</{tag}>" for figure in figures)
            return f'<tr><{tag} style="{style}">{first.strip()}</{tag}>{cells}</tr>\n'

        rows = (tr(row, "td" if i else "th") for i, row in enumerate(self.rows))
        return f"<table>{''.join(rows)}</table>"


Block = Paragraph | Table


class Page:
    def __init__(self, blocks: Iterable[Block]) -> None:
        self._blocks = list(blocks)

    def __repr__(self) -> str:
        return "\n".join(line for block in self._blocks for line in block.lines()).lstrip("\n")

    def _repr_html_(self) -> str:
        return "".join(block.as_html() for block in self._blocks)


def summary(head: Sequence[Block], extras: Iterable[Sequence[Block]], foot: Block) -> Page:
    """A page with as many of the extras as there is room for. Each comes whole or not at all."""
    blocks = [*head]
    for extra in extras:
        if len(repr(Page([*blocks, *extra, foot])).splitlines()) > SUMMARY_LINES:
            break
        blocks += extra
    return Page([*blocks, foot])
