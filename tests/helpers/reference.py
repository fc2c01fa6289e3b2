"""Convolution from its definition, in NumPy's float64. It shares no code with the library."""

import dataclasses
import itertools

import numpy as np


@dataclasses.dataclass(frozen=True)
class Conv:
    """A convolution in lax's terms, channels-last. `spread` is lax's input dilation."""

    x: tuple
    w: tuple
    strides: tuple = None
    padding: tuple = None
    dilation: tuple = None
    spread: tuple = None
    groups: int = 1

    def __post_init__(self):
        for name, fill in (("strides", 1), ("padding", (0, 0)), ("dilation", 1), ("spread", 1)):
            if getattr(self, name) is None:
                object.__setattr__(self, name, (fill,) * self.rank)

    @property
    def rank(self):
        return len(self.x) - 2

    def _axes(self):
        fields = (self.strides, self.padding, self.dilation, self.spread)
        return zip(self.x[1:-1], self.w[:-2], *fields, strict=True)

    @property
    def y(self):
        sizes = []
        for size, window, stride, (low, high), dilation, spread in self._axes():
            length = low + high + ((size - 1) * spread + 1 if size else 0)
            sizes.append(len(range(0, length - (window - 1) * dilation, stride)))
        return (self.x[0], *sizes, self.w[-1])

    def _taps(self):
        """Yields each tap, with the positions of x and of y that it connects."""
        axes = []
        for out, (size, window, stride, (low, _), dilation, spread) in zip(
            self.y[1:-1], self._axes(), strict=True
        ):
            taps = []
            for tap in range(window):
                source, rest = np.divmod(np.arange(out) * stride + tap * dilation - low, spread)
                real = (rest == 0) & (source >= 0) & (source < size)
                taps.append((tap, source[real], np.flatnonzero(real)))
            axes.append(taps)
        for combination in itertools.product(*axes):
            tap, in_x, in_y = ([axis[i] for axis in combination] for i in range(3))
            yield tuple(tap), (slice(None), *np.ix_(*in_x)), (slice(None), *np.ix_(*in_y))

    def passes(self, x, w, dy=None):
        """y, and the gradients of sum(y * dy) by x and by w."""
        dy = np.zeros(self.y) if dy is None else dy
        x, w, dy = (self._by_group(a) for a in (x, w, dy))
        y, dx, dw = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(w)
        for tap, in_x, in_y in self._taps():
            xs, dys = x[in_x], dy[in_y]
            rows = int(np.prod(xs.shape[:-2]))
            xg, dyg = (a.reshape(rows, *a.shape[-2:]).swapaxes(0, 1) for a in (xs, dys))
            wg = w[tap].swapaxes(0, 1)
            y[in_y] += (xg @ wg).swapaxes(0, 1).reshape(dys.shape)
            dx[in_x] += (dyg @ wg.swapaxes(1, 2)).swapaxes(0, 1).reshape(xs.shape)
            dw[tap] = (xg.swapaxes(1, 2) @ dyg).swapaxes(0, 1)
        return y.reshape(self.y), dx.reshape(self.x), dw.reshape(self.w)

    def forward(self, x, w):
        return self.passes(x, w)[0]

    def _by_group(self, array):
        array = np.asarray(array, np.float64)
        return array.reshape(*array.shape[:-1], self.groups, array.shape[-1] // self.groups)
