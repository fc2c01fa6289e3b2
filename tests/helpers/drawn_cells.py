"""Regions that go by cells, drawn at random, as the handler's attributes."""

from .drawn_regions import Drawing

KINDS = ("channels", "tiled", "pooling", "spreading", "padding", "folding", "packing")


def _window(d, size, is_tiled):
    """The size, and then the four numbers of its attribute."""
    if is_tiled:
        factor = d.pick(1, 2, 2, 3)
        return size * factor, factor, factor, 0, size
    window, stride = d.pick((3, 2), (3, 2), (2, 2), (3, 1), (2, 3), (1, 1), (2, 1))
    low, size = int(d.rng.integers(window)), size + 2
    return (
        size,
        window,
        stride,
        low,
        (size + low + int(d.rng.integers(window)) - window) // stride + 1,
    )


def _halo(d, size):
    length, step = int(d.rng.integers(min(size, 3) + 1)), d.pick(-1, 0, 1)
    if length == 0:
        return 0, -1, 0
    return length, int(d.rng.integers(size - length + 1)) + (length - 1) * (step < 0), step


def _steps(d, value):
    """Pointwise work with small operands, and perhaps a norm over the channels."""
    values = [value]
    for _ in range(d.pick(0, 1, 2)):
        values.append(d.step(values[-1], values))
    return values[-1]


def _norm(d, value, channels):
    if d.rng.random() < 0.3:
        value = d("sub", value, d("channel_max", value))
    mean = d("div", d("channel_sum", d("mul", value, value)), d.constant(channels))
    return d("mul", value, d("rsqrt", d("add", mean, d.constant(0.5))))


class _SmallOnly(Drawing):
    def operand(self, is_whole=None):
        return super().operand(is_whole=False)


def draw_cells(rng, kind, dtypes, elements):
    """Draws a region that goes by cells, with about so many elements."""
    dtype, rank = str(rng.choice(dtypes)), int(rng.choice([1, 2, 2, 2, 3]))
    channels = int(rng.choice([1, 6, 20, 64, 96, 328, 1040][kind == "channels" :]))
    channels = -(-channels // 8) * 8 if kind == "packing" else channels
    batch, has_rows = int(rng.choice([1, 3])), rng.random() < 0.4
    d = _SmallOnly(rng, dtypes, has_rows, False, 0)
    sizes = rng.integers(1, 2 + (elements / channels) ** (1 / rank), rank).tolist()
    attributes, totals = {}, []

    def norm(value, share=0.4):
        return _steps(d, _norm(d, value, channels) if rng.random() < share else value)

    def tensor(extent="whole"):
        return d(extent, d.pick(*dtypes))

    if kind in ("tiled", "pooling", "spreading"):
        windows = [_window(d, size, kind == "tiled") for size in sizes]
        sizes, attributes["windows"] = [w[0] for w in windows], [n for w in windows for n in w[1:]]
    if kind in ("padding", "folding"):
        attributes["halos"] = [n for size in sizes for _ in range(2) for n in _halo(d, size)]

    if kind == "channels":
        first = norm(d("add", tensor(), tensor()) if rng.random() < 0.5 else tensor(), 1)
        stores = summed = [first, norm(d("tanh", first))]
    elif kind == "tiled":
        x = _steps(d, tensor())
        pooled = norm(d("add", d(d.pick("window_sum", "window_max"), x), tensor("pooled")))
        stores = summed = [pooled, d("mul", d("repeat", d("tanh", pooled)), x)]
    elif kind == "pooling":
        x = d("max", tensor(), d.constant(0))  # With ties.
        summed = [norm(d(d.pick("window_sum", "window_max"), x))]
        stores = [*summed, d("window_winner", x)]
    elif kind == "packing":
        summed = [norm(d("add", tensor(), tensor()))]
        stores = [*summed, d("pack", d("gt", summed[0], d.constant(0.125)))]
    elif kind == "spreading":
        d("pooled", "int8")
        first = d("mul", tensor("spread"), tensor())
        stores = summed = [first, norm(d("tanh", first))]
    else:
        first = d("mul", tensor("folded"), tensor()) if kind == "folding" else d("sin", tensor())
        summed = [norm(first)]
        stores = [*summed, d("pad", d("neg", summed[0]))][kind == "padding" and d.pick(0, 1) :]
    totals = [f"sum {d.pick(*summed)}" for _ in range(d.pick(0, 0, 1, 2))]
    totals += [f"moments {d.pick(*summed)}"] * (rng.random() < 0.3)
    if totals and kind in ("spreading", "folding") and rng.random() < 0.5:
        stores = []
    return attributes | {
        "version": 4,
        "shape": (batch, *sizes, channels),
        "dtype": dtype,
        "region": "; ".join([*d.lines, *(f"store {value}" for value in stores), *totals]),
        "operand_rows": batch if any(line.startswith("row") for line in d.lines) else 1,
        "sum_rows": d.pick(1, batch),
    }
