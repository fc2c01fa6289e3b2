"""What `compare` has found, as values, and as text for a terminal or a notebook."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from ..explain.explanation import Explanation
from ..explain.records import format_bytes
from ..page import Block, Page, Paragraph, Table, summary
from .differences import Difference, Flaw

NOTICEABLE = 1.03  # Repeated timings differ by about so much.
_LEAST_BUSY = 0.8  # Of the wall time.
_CHAOTIC = 0.1  # Of the values' norm.
_SHOWN = 3

_Table = list[Sequence[str]]  # Its first row is the header.


@dataclasses.dataclass(frozen=True)
class Measured:
    milliseconds: float
    first_call_seconds: float
    bytes: int  # that XLA plans for arguments, results and temporaries


@dataclasses.dataclass(frozen=True)
class Trial:
    plain: Measured
    accelerated: Measured
    differences: tuple[Difference, ...]

    @property
    def speedup(self) -> float:
        return self.plain.milliseconds / self.accelerated.milliseconds


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}"


def _time(milliseconds: float) -> str:
    return f"{milliseconds:.0f} ms" if milliseconds >= 100 else f"{milliseconds:.3g} ms"


def _difference_row(name: str, d: Difference) -> list[str]:
    name += "" if d.agrees else f" ({d.flaw})"
    return [name, *map(_figure, (d.plain, d.accelerated, d.between))]


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    device: str
    on_gpu: bool
    forward: Trial
    with_gradients: Trial | None
    parameters: str  # what the gradients are for
    plain_breakdown: Mapping[str, float]  # milliseconds on the GPU, by kind of kernel
    breakdown: Mapping[str, float]  # the same through `accelerate`
    explanation: Explanation  # these three are with gradients, if those were taken
    notes: tuple[str, ...]
    compute_dtype: str | None = None  # the option's value

    @property
    def speedup(self) -> float:
        """The gain with gradients, if those were taken, or else without."""
        return (self.with_gradients or self.forward).speedup

    @property
    def agrees(self) -> bool:
        """Whether every array could be judged, and differs from float32 only by rounding."""
        return all(d.agrees for d in self._differences())

    @property
    def verdict(self) -> str:
        if any(d.flaw not in (None, Flaw.UNJUDGED) for d in self._differences()):
            return (
                "Do not turn it on yet: some values are further from float32 than XLA's own "
                "rounding explains. Please report this."
            )
        doubt = "" if self.agrees else " Some of its values could not be judged."
        if not self.on_gpu:
            return f"This ran without an NVIDIA GPU, so its times say nothing about one.{doubt}"
        what = "with gradients, it" if self.with_gradients else "the call"
        speed = f"{what} runs at {self.speedup:.2f}x XLA's speed"
        if self.speedup < NOTICEABLE:
            return f"Leave it off: {speed}.{doubt}"
        if doubt:
            return f"Do not turn it on yet, though {speed}.{doubt}"
        rounding = f"rounding to {self.compute_dtype}" if self.compute_dtype else "rounding"
        return f"Turn it on: {speed}, and its values differ only by {rounding}."

    def _trials(self) -> dict[str, Trial]:
        first = {"with gradients": self.with_gradients} if self.with_gradients else {}
        return first | {"forward": self.forward}

    def _differences(self) -> list[Difference]:
        return [d for trial in self._trials().values() for d in trial.differences]

    def _costs(self) -> _Table:
        table: _Table = [(f"on {self.device}", "plain", "accelerated", "gain")]
        for name, trial in self._trials().items():
            both = plain, fast = trial.plain, trial.accelerated
            table += [
                (name, *(_time(m.milliseconds) for m in both), f"{trial.speedup:.2f}x"),
                ("  first call", *(f"{m.first_call_seconds:.1f} s" for m in both), ""),
                ("  memory", format_bytes(plain.bytes), format_bytes(fast.bytes), ""),
            ]
        return table

    def _values(self) -> _Table:
        table: _Table = [
            ("relative difference from float32", "plain", "accelerated", "between them")
        ]
        for trial, kind in ((self.forward, "results"), (self.with_gradients, "gradients")):
            if trial is None:
                continue
            whole, *each = (d for d in trial.differences if d.kind == kind)
            table.append(_difference_row(kind, whole))
            if len(each) > 1:
                table += [_difference_row(f"  {d.name}", d) for d in each[:_SHOWN]]
        beside = self.with_gradients.differences if self.with_gradients else ()
        wrong = [d for d in beside if d.kind == "results" and d.name and not d.agrees]
        return table + [_difference_row(f"with gradients, {d.name}", d) for d in wrong[:_SHOWN]]

    def _times(self) -> _Table:
        total = sum(self.breakdown.values())
        table: _Table = [("where the GPU's time goes, ms", "plain", "accelerated", "share")]
        for kind in {**self.breakdown, **self.plain_breakdown}:
            plain, fast = (times.get(kind, 0) for times in (self.plain_breakdown, self.breakdown))
            table.append((kind, f"{plain:.2f}", f"{fast:.2f}", f"{fast / total:.0%}"))
        return table

    def _warnings(self) -> Iterator[str]:
        """What could mislead a reader of the figures."""
        if any(d.flaw is Flaw.UNJUDGED and d.plain is not None for d in self._differences()):
            yield "Some arrays are all NaNs under plain XLA too. Try other inputs."
        step = (self.with_gradients or self.forward).accelerated.milliseconds
        if self.breakdown and (busy := sum(self.breakdown.values()) / step) < _LEAST_BUSY:
            yield f"The GPU is busy for only {busy:.0%} of a step. A larger batch may gain more."
        yield from self.notes
        wholes = [d for d in self._differences() if not d.name]
        if any((d.plain or 0) > _CHAOTIC for d in wholes):
            yield (
                "Rounding alone moves XLA's own values a long way, as it does in deep models with "
                "ReLUs or random weights. For a sharper check, compare the model in float32."
            )

    def details(self) -> Page:
        """All figures, the worst arrays, and where the GPU's time goes."""
        tables = [self._costs(), self._values(), *([self._times()] if self.breakdown else [])]
        remarks = [*self._warnings(), self.explanation.headline()]
        if self.parameters:
            remarks.append(
                f"Gradients are for {self.parameters}. The forward run reuses their tuning."
            )
        if self.on_gpu and not self.breakdown:
            remarks.append("There is no profile: one is being taken, or CUPTI is not available.")
        return Page([Paragraph(self.verdict), *map(Table, tables), *map(Paragraph, remarks)])

    def _main_figures(self) -> Table:
        header, *costs = self._costs()
        rows = [header, *costs[:4]]  # Of the forward run beside gradients, its time.
        for trial, kind in ((self.forward, "results"), (self.with_gradients, "gradients")):
            if trial:
                whole = next(d for d in trial.differences if d.kind == kind)
                rows.append((*_difference_row(f"error of the {kind}", whole)[:3], ""))
        worst = dict.fromkeys(d.name for d in self._differences() if d.name and not d.agrees)
        return Table([*rows, *((f"  in {name}", "", "", "") for name in [*worst][:_SHOWN])])

    def _where(self) -> str:
        total = sum(self.breakdown.values())
        shares = [f"{time / total:.0%} {kind}" for kind, time in self.breakdown.items()][:_SHOWN]
        return self.explanation.headline() + (f" GPU time: {', '.join(shares)}." if shares else "")

    def _summary(self) -> Page:
        head: list[Block] = [
            Paragraph(self.verdict),
            self._main_figures(),
            Paragraph(self._where(), most_lines=3),
        ]
        warnings: list[list[Block]] = [[Paragraph(w, most_lines=3)] for w in self._warnings()]
        misses = [*self.explanation.missed_blocks()]
        foot = Paragraph("Errors are against float32. For more, see .details() and .explanation.")
        return summary(head, [*warnings[:2], *misses, *warnings[2:]], foot)

    def __repr__(self) -> str:
        return repr(self._summary())

    def _repr_html_(self) -> str:
        return self._summary()._repr_html_()
