"""All the convolutions of a function. It prints as a summary, and has the details on request."""

import collections
import functools
from collections.abc import Iterator

from ..page import Block, Page, Paragraph, Table, summary
from .details import Details
from .misses import Miss, find_misses
from .records import CUDNN, OURS, XLA, Convolution, Neighbour, total_flops, total_microseconds

_MOST_MISSES = 4


class Explanation(tuple[Convolution, ...]):
    """The convolutions in program order."""

    neighbours: tuple[Neighbour, ...] = ()  # The moments of norms, and pooling.
    sums: tuple[Neighbour, ...] = ()  # All others.

    @property
    def flops(self) -> int:
        """The FLOPs of all the convolutions."""
        return total_flops(self)

    @property
    def microseconds(self) -> float:
        """The total of the passes that have a time."""
        return total_microseconds(self)

    @functools.cached_property
    def missed(self) -> list[Miss]:
        """What was not accelerated, the largest first."""
        return find_misses(self, (*self.neighbours, *self.sums))

    def details(self) -> Details:
        """Every layer and pass with its time, and every reason."""
        return Details(self, (*self.neighbours, *self.sums))

    def headline(self) -> str:
        if not self:
            return "The function has no convolutions."
        counts = collections.Counter(entry.runs_on for entry in self)
        places = ", ".join(f"{count} {place}" for place, count in counts.most_common())
        return f"Convolution passes, forward and backward: {places}."

    def missed_blocks(self) -> Iterator[list[Block]]:
        for i, miss in enumerate(self.missed[:_MOST_MISSES]):
            yield [*([] if i else [Paragraph("Missed, the largest first:")]), *miss.paragraphs()]

    def _table(self) -> Table:
        others = collections.Counter(
            OURS if f.is_ours else XLA for f in (*self.neighbours, *self.sums)
        )
        rows = [("", "passes", "GFLOP", "time, ms", "reductions")]
        for place in dict.fromkeys((OURS, CUDNN, XLA, *(entry.runs_on for entry in self))):
            own = Explanation(entry for entry in self if entry.runs_on == place)
            mark = "~" if any(entry.estimated for entry in own) else ""
            time = f"{mark}{own.microseconds / 1e3:.3g}" if own.microseconds else "-"
            rows.append((place, str(len(own)), f"{own.flops / 1e9:.4g}", time, str(others[place])))
        return Table(rows)

    def _summary(self) -> Page:
        if not self and not self.neighbours:
            return Page([Paragraph("no convolutions")])
        reached = sum(entry.runs_on != XLA for entry in self)
        answer = f"{reached} of {len(self)} convolution passes are accelerated."
        if any(not entry.on_gpu for entry in self):
            answer = (
                f"There is no NVIDIA GPU here, so XLA runs everything. On an H200, {reached} of "
                f"{len(self)} convolution passes would be accelerated."
            )
        foot = "" if self.missed else "Nothing large was missed. "
        foot += "For every layer, print explain(...).details()."
        return summary([Paragraph(answer), self._table()], self.missed_blocks(), Paragraph(foot))

    def __repr__(self) -> str:
        return repr(self._summary())

    def _repr_html_(self) -> str:
        return self._summary()._repr_html_()
