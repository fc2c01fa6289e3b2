"""Writes the tables of docs/performance.md from the files in `data/`."""

import collections
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from jax_cudnn_conv._api.compare.report import NOTICEABLE

from .helpers import results
from .helpers.results import CONV_FUSION, MIXED, TITLES, Row

PAGE = Path(__file__).parents[1] / "docs/performance.md"

Table = Iterator[Sequence[str]]  # The header, and then the rows.


def _data(name: str) -> list[Row]:
    return results.load(results.DATA / f"{name}.json")


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _pair(row: Row, key: str, way: str = "accelerate") -> str:
    return " / ".join(_number(row[w][key]) for w in ("XLA", way)) if key in row["XLA"] else ""


def _gains(row: Row, way: str) -> list[str]:
    busy = sum(row["XLA"]["busy_ms"].values()) / sum(row[way]["busy_ms"].values())
    return [f"{_number(gain)}x" for gain in (results.gain(row, way), busy)]


def _models(is_published: bool) -> Table:
    yield "Model", "Timed in", "Training, ms", "Gain", "GPU-busy", "Forward, ms"
    for row in sorted(_data("models"), key=results.gain, reverse=True):
        if row["is_published"] == is_published:
            training, forward = (_pair(row, f"{kind}_ms") for kind in ("training", "inference"))
            yield TITLES[row["name"]], row["dtype"], training, *_gains(row, "accelerate"), forward


def _costs() -> Table:
    yield "Model", "Timed in", "Training, MiB", "Forward, MiB", "First call, s"
    for row in sorted(_data("models"), key=lambda row: TITLES[row["name"]]):
        keys = "training_mib", "inference_mib", "first_call_s"
        yield TITLES[row["name"]], row["dtype"], *(_pair(row, key) for key in keys)


def _mixed() -> Table:
    yield "Model", "Training, ms", "Gain", "GPU-busy", "Training, MiB", "Error of the results"
    for row in filter(lambda row: MIXED in row, _data("models")):
        time, memory = (_pair(row, key, MIXED) for key in ("training_ms", "training_mib"))
        errors = "{plain:.0e} / {accelerated:.0e}".format(**row[MIXED]["differences"][0])
        yield TITLES[row["name"]], time, *_gains(row, MIXED), memory, errors


def _what_the_flag_does(row: Row) -> str:
    if CONV_FUSION not in row:
        return "Has not been tried on"
    if "error" in row[CONV_FUSION]:
        return "Fails to compile"
    return "" if results.gain(row, CONV_FUSION) > NOTICEABLE else "Is no faster on"


def _conv_fusion() -> Table:
    yield "Model", "Timed in", "Gain of the flag", "Our gain over that"
    helped = (row for row in _data("models") if not _what_the_flag_does(row))
    for row in sorted(helped, key=lambda row: -results.gain(row, CONV_FUSION)):
        gain = results.gain(row, CONV_FUSION)
        gains = (f"{_number(each)}x" for each in (gain, results.gain(row) / gain))
        yield TITLES[row["name"]], row["dtype"], *gains


def _conv_fusion_elsewhere() -> Table:
    yield "The flag", "Models"
    titles = collections.defaultdict(list)
    for row in _data("models"):
        if outcome := _what_the_flag_does(row):
            suffix = " in float32" if row["name"].endswith("_f32") else ""
            titles[outcome].append(TITLES[row["name"]] + suffix)
    for outcome in sorted(titles):
        yield outcome, "; ".join(sorted(titles[outcome]))


def _convergence() -> Table:
    yield "Model", "float32 under XLA", "`compute_dtype`"
    for row in _data("convergence"):
        both = (row[way] for way in ("XLA", MIXED))
        yield (
            row["name"],
            *(f"{statistics.mean(x):.4f} ({min(x):.4f} to {max(x):.4f})" for x in both),
        )


def _launcher() -> Table:
    yield "Script", "Launcher, ms", "`accelerate`, ms"
    for row in _data("launcher"):
        yield row["name"], *(f"{row[way]:.2f}" for way in ("launcher", "accelerate"))


def _families() -> Table:
    yield "Family", "Speed against XLA", "Speed against PyTorch", "Time over floor"
    rows = _data("layers")
    for family in (*dict.fromkeys(row["family"] for row in rows), "all"):
        own = [row for row in rows if family in (row["family"], "all")]
        gains = ([results.speedup(row, peer) for row in own] for peer in ("XLA", "PyTorch"))
        floor = statistics.geometric_mean(results.over_floor(row, "ours") for row in own)
        yield family, *(f"{statistics.geometric_mean(g):.1f}x" for g in gains), f"{floor:.1f}"


def _layers() -> Table:
    yield "Layer", "Family", "Floor", "Ours", "XLA", "PyTorch"
    for row in _data("layers"):
        times = (" / ".join(f"{us:.0f}" for us in row[w]["us"]) for w in ("ours", "XLA", "PyTorch"))
        yield row["name"], row["family"], f"{row['floor']:.0f}", *times


def _lowering() -> Table:
    yield "Depth, in ResNet-50s", "Tracing, s", "Lowering, s", "Host memory, MiB"
    for row in _data("lowering"):
        pairs = zip(row["XLA"], row["accelerate"], strict=True)
        yield str(row["name"]), *(f"{plain:.1f} / {ours:.1f}" for plain, ours in pairs)


_TABLES: dict[str, Callable[[], Table]] = {
    "published models": partial(_models, True),
    "own models": partial(_models, False),
    "costs": _costs,
    "mixed": _mixed,
    "conv fusion": _conv_fusion,
    "conv fusion elsewhere": _conv_fusion_elsewhere,
    "convergence": _convergence,
    "launcher": _launcher,
    "families": _families,
    "layers": _layers,
    "lowering": _lowering,
}


def filled(page: str) -> str:
    """Each table follows a comment that names it."""

    def fill(found: re.Match[str]) -> str:
        header, *rows = _TABLES[found[2]]()
        lines = (f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
        return found[1] + "".join(lines)

    return re.sub(r"(<!-- benchmarks.tables: (.*) -->\n)(\|.*\n)*", fill, page)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
