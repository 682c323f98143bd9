"""The transforms of Winograd's F(side x side, 3 x 3), for a side of 2 or 4.

Side 2 only adds, subtracts and halves, so it is exact on small integers, and an output depends only
on inputs in its own window. Side 4 has neither property. It evaluates at 0, ±A, ±B and infinity,
where it errs half as much as at the usual ±1 and ±2.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from skimconv.jit.values import Value, fma

_A, _B = 11 / 16, 3 / 2
_AA, _BB = _A * _A, _B * _B


def inputs(d: Sequence[Value]) -> list[Value]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    first, last = (fma(d[n], _AA * _BB, fma(d[n + 2], -_AA - _BB, d[n + 4])) for n in (0, 1))
    middle = []
    for point, other in (_A, _BB), (_B, _AA):
        even, odd = fma(d[2], -other, d[4]), fma(d[1], -other, d[3])
        middle += [fma(odd, point, even), fma(odd, -point, even)]
    return [first, *middle, last]


def weights(g: Sequence[Any], side: int) -> list[Any]:
    if side == 2:
        ends = g[0] + g[2]
        return [g[0], (ends + g[1]) * 0.5, (ends - g[1]) * 0.5, g[2]]
    middle = [
        (g[0] + g[2] * point**2 + g[1] * point) / (2 * point**2 * (point**2 - other))
        for point, other in ((_A, _BB), (-_A, _BB), (_B, _AA), (-_B, _AA))
    ]
    return [g[0] / (_AA * _BB), *middle, g[2]]


def weight_matrix(side: int) -> np.ndarray:
    return np.stack(weights([*np.eye(3)], side))


def outputs(m: Sequence[Value]) -> list[Value]:
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_a + even_b,
        fma(odd_a, _A, odd_b * _B),
        fma(even_a, _AA, even_b * _BB),
        fma(odd_a, _A * _AA, fma(odd_b, _B * _BB, m[5])),
    ]


def along_both_axes(
    transform: Callable[[Sequence[Value]], list[Value]], side: int, load: Callable[[int], Value]
) -> Iterator[tuple[int, Value]]:
    """Of a square numbered row by row. Results come a column at a time, to free registers."""
    rows = [transform([load(row * side + column) for column in range(side)]) for row in range(side)]
    for number, column in enumerate(zip(*rows, strict=True)):
        for row, value in enumerate(transform(column)):
            yield row * len(rows[0]) + number, value
