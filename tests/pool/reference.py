"""Pooling in float64, one window and one cell at a time. It shares no code with skimconv."""

import itertools
import math

import numpy as np

from support.reference import as_array, padding_pairs, per_axis


def sliding(
    sizes, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, count_include_pad=True
):
    """For each axis and output, the window's inputs and how many cells an average counts."""
    kernel, gaps = per_axis(kernel_size, len(sizes)), per_axis(dilation, len(sizes))
    steps = kernel if stride is None else per_axis(stride, len(sizes))
    spans = [(k - 1) * gap + 1 for k, gap in zip(kernel, gaps, strict=True)]
    pairs = padding_pairs(padding, sizes, spans, steps)
    axes = []
    for size, span, step, gap, (before, after) in zip(
        sizes, spans, steps, gaps, pairs, strict=True
    ):
        windows = []
        for start in itertools.count(-before, step):
            overhang = start + span - size - after
            if overhang > 0 and not (ceil_mode and overhang < step and start < size):
                break
            cells = [at for at in range(start, start + span, gap) if at < size + after]
            inside = [at for at in cells if 0 <= at < size]
            windows.append((inside, len(cells if count_include_pad else inside)))
        axes.append(windows)
    return axes


def adaptive(sizes, output_size):
    axes = []
    for size, count in zip(sizes, per_axis(output_size, len(sizes)), strict=True):
        ends = [(n * size // count, math.ceil((n + 1) * size / count)) for n in range(count)]
        axes.append([(range(start, stop), stop - start) for start, stop in ends])
    return axes


def _windows(axes, sizes):
    """Each output's flat input positions in row-major order, and its number of counted cells."""
    positions = np.arange(math.prod(sizes)).reshape(sizes)
    for sides in itertools.product(*axes):
        cells = itertools.product(*(inside for inside, _ in sides))
        yield [positions[cell] for cell in cells], math.prod(count for _, count in sides)


def _shaped(columns, axes):
    stacked = np.stack(columns, -1)
    return stacked.reshape(*stacked.shape[:2], *map(len, axes))


def maxima(x, axes):
    """The values and their indices: the first of equal numbers, or the last NaN."""
    flat, values, indices = as_array(x).reshape(*x.shape[:2], -1), [], []
    for cells, _ in _windows(axes, x.shape[2:]):
        best, where = np.full(x.shape[:2], -np.inf), np.full(x.shape[:2], -1)
        for cell in cells:
            wins = (where < 0) | (flat[..., cell] > best) | np.isnan(flat[..., cell])
            best, where = np.where(wins, flat[..., cell], best), np.where(wins, cell, where)
        values.append(best)
        indices.append(where)
    return _shaped(values, axes), _shaped(indices, axes)


def maxima_gradient(grad, x, axes):
    indices, grad = maxima(x, axes)[1], as_array(grad)
    total = np.zeros((*x.shape[:2], math.prod(x.shape[2:])))
    for at in zip(*np.nonzero(indices >= 0), strict=True):
        total[at[0], at[1], indices[at]] += grad[at]
    return total.reshape(x.shape)


def averages(x, axes, divisor=None):
    flat = as_array(x).reshape(*x.shape[:2], -1)
    windows = _windows(axes, x.shape[2:])
    return _shaped([flat[..., at].sum(-1) / (divisor or n or 1) for at, n in windows], axes)


def averages_gradient(grad, x, axes, divisor=None):
    flat = as_array(grad).reshape(*grad.shape[:2], -1)
    total = np.zeros((*x.shape[:2], math.prod(x.shape[2:])))
    for output, (cells, count) in enumerate(_windows(axes, x.shape[2:])):
        total[..., cells] += flat[..., output, None] / (divisor or count or 1)
    return total.reshape(x.shape)
