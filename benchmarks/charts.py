"""Draws the benchmarks' results. As a program, it saves one of the manual's two charts."""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from .helpers import results
from .helpers.results import Row

COLOURS = {"ours": "#0b6e99", "XLA": "#d1731f", "PyTorch": "#555555"}
_PASSES = ("Forward", "Input gradient", "Weight gradient")
_RATIOS = (0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)


def _families(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Both the families and their layers are in rising order of our gain over XLA."""
    families: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: results.speedup(row, "XLA")):
        families.setdefault(row["family"], []).append(row)
    return dict(sorted(families.items(), key=lambda item: _mean_speedup(item[1])))


def _mean_speedup(rows: Sequence[Row]) -> float:
    return statistics.geometric_mean(results.speedup(row, "XLA") for row in rows)


def _places(families: dict[str, list[Row]]) -> list[tuple[int, Row]]:
    """Along an axis, with a gap between families."""
    numbered = [(gaps, row) for gaps, rows in enumerate(families.values()) for row in rows]
    return [(i + gaps, row) for i, (gaps, row) in enumerate(numbered)]


def _show_ratios(axes: Axes, axis: Axis) -> None:
    low, high = axis.get_view_interval()
    ticks = [ratio for ratio in _RATIOS if low <= ratio <= high]
    axis.set_ticks(ticks, [f"{ratio:g}x" for ratio in ticks])
    axis.set_ticks([], minor=True)
    axis.grid(color="0.9")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def speedups(rows: Sequence[Row]) -> Figure:
    figure, axes = plt.subplots(figsize=(10, 4.2), layout="constrained")
    families = _families(rows)
    places, ordered = zip(*_places(families), strict=True)
    xla, torch = (np.array([results.speedup(r, p) for r in ordered]) for p in ("XLA", "PyTorch"))
    bars = axes.bar(places, xla - 1, bottom=1, color=COLOURS["ours"], label="against XLA")
    (dots,) = axes.plot(places, torch, "o", ms=5, mfc="white", mec="black", label="against PyTorch")
    axes.axhline(1, color="black", linewidth=0.8)
    for family, members in families.items():
        middle = statistics.mean(p for p, r in zip(places, ordered, strict=True) if r in members)
        label = f"{family}\n{_mean_speedup(members):.1f}x"
        axes.text(
            middle, 0.97, label, transform=axes.get_xaxis_transform(), ha="center", va="top",
            backgroundcolor="white",
        )  # fmt: skip
    axes.set(yscale="log", ylim=(0.8 * min(*xla, *torch, 1), 2.8 * max(*xla, *torch)), xmargin=0.01)
    axes.set_xticks(places, [row["name"] for row in ordered], fontsize=8)
    plt.setp(axes.get_xticklabels(), rotation=50, ha="right", rotation_mode="anchor")
    axes.set_title(f"Speed-up on real layers, forward and both gradients ({rows[0]['device']})")
    axes.legend(handles=[bars, dots], loc=(0.02, 0.55), frameon=False)
    _show_ratios(axes, axes.yaxis)
    return figure


def distances_to_floor(rows: Sequence[Row]) -> Figure:
    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.21 * len(rows)), layout="constrained")
    places, ordered = zip(*_places(_families(rows)), strict=True)
    ratios = {name: [results.over_floor(row, name) for row in ordered] for name in COLOURS}
    axes.hlines(places, 1, np.max(list(ratios.values()), 0), color="0.8", linewidth=0.8)
    for name, marker in (("XLA", "s"), ("ours", "o"), ("PyTorch", "x")):
        axes.plot(ratios[name], places, marker, color=COLOURS[name], label=name)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", ymargin=0.02, xlabel="time over the hardware's floor (less is better)")
    axes.set_yticks(places, [row["name"] for row in ordered], fontsize=8)
    axes.invert_yaxis()
    axes.set_title(f"Distance to the floor ({rows[0]['device']})")
    axes.legend(loc="upper right")
    _show_ratios(axes, axes.xaxis)
    return figure


def speedups_by_pass(rows: Sequence[Row]) -> Figure:
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    families = _families(rows)
    for i, name in enumerate(_PASSES):
        means = np.array([
            statistics.geometric_mean(row["XLA"]["us"][i] / row["ours"]["us"][i] for row in members)
            for members in families.values()
        ])  # fmt: skip
        places = np.arange(len(families)) + 0.27 * (i - 1)
        colour = (COLOURS["ours"], (i + 1) / len(_PASSES))
        bars = axes.bar(places, means - 1, 0.25, bottom=1, color=colour, label=name)
        axes.bar_label(bars, [f"{mean:.1f}" for mean in means], fontsize=8)
    axes.set(yscale="log", ymargin=0.1, title=f"Speed-up against XLA ({rows[0]['device']})")
    axes.set_xticks(range(len(families)), list(families))
    axes.legend(loc="upper left", frameon=False)
    _show_ratios(axes, axes.yaxis)
    return figure


def _label(row: Row) -> str:
    xla, ours = (results.step_ms(row, way) for way in ("XLA", "accelerate"))
    remark = "" if "training_ms" in row["XLA"] else ", inference"
    return f" {xla / ours:#.3g}x   {xla:.3g} → {ours:.3g} ms{remark}"


def models(every: Sequence[Row]) -> Figure:
    titles = {True: "From published packages, unedited", False: "Written for this benchmark"}
    groups = {t: [row for row in every if row["is_published"] == key] for key, t in titles.items()}
    groups = {title: rows for title, rows in groups.items() if rows}
    sizes = [len(rows) for rows in groups.values()]
    figure, panels = plt.subplots(
        len(groups), figsize=(9, 1.2 + 0.26 * sum(sizes)), sharex=True, squeeze=False,
        height_ratios=sizes, layout="constrained",
    )  # fmt: skip
    gains = [*map(results.gain, every)]
    for axes, (title, rows) in zip(panels.flat, groups.items(), strict=True):
        ordered = sorted(rows, key=results.gain)
        ratios, labels = [*map(results.gain, ordered)], [*map(_label, ordered)]
        names = [f"{results.TITLES[row['name']]}, {row['dtype']}" for row in ordered]
        bars = axes.barh(names, np.array(ratios) - 1, left=1, color=COLOURS["ours"])
        axes.bar_label(bars, labels, fontsize=9)
        axes.set(xscale="log", xlim=(min(*gains, 1), 6 * max(gains)), ymargin=0.02)
        axes.set_title(title, loc="left", fontsize=10)
        _show_ratios(axes, axes.xaxis)
    figure.suptitle(f"Loss and gradients through accelerate, against XLA ({rows[0]['device']})")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.charts", description=__doc__)
    parser.add_argument("kind", choices=["layers", "models"])
    parser.add_argument("picture", type=Path, help="the file to write")
    parser.add_argument("--json", type=Path, help="from that benchmark (default: the published)")
    args = parser.parse_args()
    rows = results.load(args.json or results.DATA / f"{args.kind}.json")
    figure = speedups(rows) if args.kind == "layers" else models(rows)
    figure.savefig(args.picture, dpi=150)


if __name__ == "__main__":
    main()
