"""Regions drawn at random, as the handler's attributes.

Their values stay of a modest size, and jump only where an operand says so, so that any two ways of
rounding agree closely.
"""

import numpy as np

from .region_model import operand_types
from .support import normal

UNARY = ("neg", "abs", "logistic", "tanh", "erf", "erfc", "sin", "cos")
OF_A_BOUNDED = ("exp", "expm1")
OF_A_POSITIVE = ("sqrt", "rsqrt", "log", "log1p")


class Drawing:
    def __init__(self, rng, dtypes, has_rows, has_masks, most_whole):
        self.rng, self.dtypes, self.has_rows, self.has_masks = rng, dtypes, has_rows, has_masks
        self.lines, self.whole, self.most_whole = [], [], most_whole

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def __call__(self, *words):
        self.lines.append(" ".join(map(str, words)))
        return len(self.lines) - 1

    def constant(self, value):
        return self("constant", float(value).hex())

    def operand(self, is_whole=None):
        count = sum(line.startswith(("whole", "channel", "row")) for line in self.lines)
        if is_whole or (is_whole is None and self.rng.random() < 0.4):
            if len(self.whole) < self.most_whole and count < 8:
                self.whole.append(self("whole", self.pick(*self.dtypes)))
            if self.whole:
                return self.pick(self.whole[-1], *self.whole)
        if count >= 8 or self.rng.random() < 0.2:
            return self.constant(self.pick(0.5, -1.25))
        extent = self.pick("channel", "row") if self.has_rows else "channel"
        return self(extent, self.pick("float32", *self.dtypes))

    def predicate(self):
        if self.has_masks:
            self.has_masks = False
            return self("whole", "bool")
        test = self(self.pick("lt", "le", "gt", "ge", "eq", "ne"), self.operand(), self.constant(0))
        other = (
            self("gt", self("sign", self.operand()), self.constant(0.5))
            if self.rng.random() < 0.3
            else None
        )
        return self(self.pick("and", "or"), self("not", test), other) if other else test

    def step(self, value, earlier):
        kind = self.pick(
            *["add", "add", "mul", "sub", "max", "min"] * 2, "select", "select", *range(5)
        )
        if kind == "select":
            return self("select_n", self.predicate(), self.pick(*earlier), value)
        if isinstance(kind, str):
            other = self.pick(
                self.operand, self.operand, lambda: self("logistic", self.pick(*earlier))
            )()
            return self(kind, *self.pick((value, other), (other, value)))
        if kind < 2:
            return self(self.pick(*UNARY), value)
        positive = self("add", self("abs", self.pick(value, *earlier)), self.constant(1))
        if kind == 2:
            return self("div", value, positive)
        if kind == 3:
            return self("mul", value, self(self.pick(*OF_A_BOUNDED), self("neg", positive)))
        root = self.pick(*OF_A_POSITIVE, "pow")
        return self(
            "add", value, self(root, positive, *[self.constant(0.5)] if root == "pow" else [])
        )


def draw_region(rng, dtypes, batch, *, has_pass, sums=True, rows=True, whole=3, masks=True):
    """`dtypes` are those that its whole operands may have."""
    rows = rows and rng.random() < 0.5
    d = Drawing(rng, dtypes, rows, masks and whole > 0 and rng.random() < 0.3, whole)
    values = [d("input") if has_pass else d.operand(is_whole=True)]
    for _ in range(d.pick(0, 1, 2, 3, 5, 8)):
        values.append(d.step(values[-1], values))
    first = d.pick(values[0], values[-1], values[-1], *values)
    stores = sorted({first, d.pick(first, values[-1])}) if has_pass or rng.random() < 0.5 else []
    totals = d.pick([], ["sum"], ["sum"] * 2, ["sum"] * 4, ["moments"], ["sum", "moments", "sum"])
    totals = (totals or ([] if has_pass else ["sum"])) if sums else []
    ends = []
    for kind in totals:
        value = d.pick(*values, *stores * 3)
        ends.append(f"{kind} {d('mul', value, d.operand()) if rng.random() < 0.4 else value}")
    return {
        "region": "; ".join([*d.lines, *(f"store {value}" for value in stores), *ends]),
        "operand_rows": batch if any(line.startswith("row") for line in d.lines) else 1,
        "sum_rows": d.pick(1, batch, batch) if rows else 1,
    }


def draw_operands(rng, attributes, shape):
    def draw(sizes, dtype):
        if dtype == np.int8 and "windows" not in attributes:
            return rng.integers(-128, 128, sizes, dtype)
        if dtype == np.int8:
            return rng.integers(np.prod(attributes["windows"][::4]), size=sizes, dtype=dtype)
        return rng.random(sizes) < 0.7 if dtype == np.bool_ else normal(rng, sizes, dtype)

    return [draw(*pair) for pair in operand_types(attributes, shape)]
