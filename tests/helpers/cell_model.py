"""What a region's windows and halos mean, by tables of indices, in NumPy or JAX."""

import itertools

import numpy as np


def _windows(attributes):
    return np.reshape(attributes["windows"], (-1, 4)).tolist()


def _copied(attributes, shape):
    """For each spatial axis, the position that each padded one is a copy of, or -1."""
    for size, ends in zip(shape[1:-1], np.reshape(attributes["halos"], (-1, 2, 3)), strict=True):
        before, after = (start + step * np.arange(length) for length, start, step in ends)
        yield np.concatenate([before, np.arange(size), after])


def other_shape(attributes, shape):
    """The shape of a tensor that is pooled or padded."""
    if "halos" in attributes:
        return (shape[0], *map(len, _copied(attributes, shape)), shape[-1])
    sizes = [out for *_, out in _windows(attributes)] if "windows" in attributes else shape[1:-1]
    return (shape[0], *sizes, shape[-1])


def _taps(attributes):
    """For each tap and spatial axis, its position in each window."""
    return itertools.product(
        *(
            [np.arange(out) * stride + tap - low for tap in range(window)]
            for window, stride, low, out in _windows(attributes)
        )
    )


def _gather(xp, x, tables, fill):
    for axis, table in enumerate(tables, 1):
        is_inside = (table >= 0) & (table < x.shape[axis])
        taken = xp.take(x, np.where(is_inside, table, 0), axis)
        x = xp.where(is_inside.reshape(-1, *[1] * (x.ndim - axis - 1)), taken, fill)
    return x


def _scatter(xp, y, tables, shape):
    for axis, table in enumerate(tables, 1):
        size, y = shape[axis], xp.moveaxis(y, axis, 0)
        places = np.where((table >= 0) & (table < size), table, size)
        total = xp.zeros((size + 1, *y.shape[1:]), y.dtype)
        if xp is np:
            np.add.at(total, places, y)
        else:
            total = total.at[places].add(y)
        y = xp.moveaxis(total[:size], 0, axis)
    return y


def cell_operations(attributes, shape, xp):
    def taps(x, fill):
        x = xp.broadcast_to(x, (*shape[:-1], x.shape[-1]))
        return xp.stack([_gather(xp, x, tables, fill) for tables in _taps(attributes)])

    def winner(x):
        leader, *others = taps(x, -np.inf)
        numbers = xp.zeros_like(leader)
        for number, tap in enumerate(others, 1):
            numbers, leader = (
                xp.where(leader >= tap, *pair) for pair in [(numbers, number), (leader, tap)]
            )
        return numbers

    def spread(y, winners=None):
        return sum(
            _scatter(xp, y if winners is None else xp.where(winners == number, y, 0), tables, shape)
            for number, tables in enumerate(_taps(attributes))
        )

    def repeat(y):
        pairs = zip(shape[1:-1], _windows(attributes), strict=True)
        return _gather(
            xp, y, [(np.arange(n) + low) // stride for n, (_, stride, low, _) in pairs], np.nan
        )

    return {
        "channel_sum": lambda x: xp.broadcast_to(x, (*x.shape[:-1], shape[-1])).sum(
            -1, keepdims=True
        ),
        "channel_max": lambda x: x.max(-1, keepdims=True),
        "window_sum": lambda x: taps(x, 0).sum(0),
        "window_max": lambda x: taps(x, -np.inf).max(0),
        "window_winner": winner,
        "repeat": repeat,
        "spread": spread,
        "pad": lambda x: _gather(xp, x, _copied(attributes, shape), np.nan),
        "folded": lambda y: _scatter(xp, y, _copied(attributes, shape), shape),
    }
