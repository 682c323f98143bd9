"""Regions on the CPU: counted, listed, grown and followed by kernels."""

import functools
import itertools
import math
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm import pointwise
from skimconv.backends.llvm.region.hold import follow
from skimconv.backends.llvm.region.kernel import (
    RUN,
    count_active,
    grow_across,
    grow_along,
    list_active,
)
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core.cache import lazy
from skimconv.core.region import Growth, Region
from skimconv.geometry import Spans
from skimconv.jit.kernel import Launch
from skimconv.jit.tables import table
from skimconv.jit.target import Target, current_target

_CHUNK = 1 << 16  # bytes of mask in a task: a few microseconds, enough to be worth a thread


@functools.cache
def _launches(target: Target) -> tuple[Launch, Launch]:
    return count_active().prepare(chunk=_CHUNK), list_active().prepare(chunk=_CHUNK)


class LlvmRegion(Region):
    @lazy
    def count(self) -> int:
        size, (count, self._list) = self.flags.numel(), _launches(current_target())
        counts = array("q", [0]) * -(-size // _CHUNK)
        count(len(counts), flags=self.flags, counts=counts, size=size)
        self._starts = array("q", itertools.accumulate(counts, initial=0))
        return self._starts[-1]

    @lazy
    def _rows(self) -> Tensor:
        flags, rows = self.flags, self.flags.new_empty(self.count, dtype=torch.int64)
        tasks = len(self._starts) - 1
        self._list(tasks, flags=flags, starts=self._starts, rows=rows, size=flags.numel())
        return rows

    def listed(self) -> Tensor:
        return self._rows

    def copy(self, source: Tensor, target: Tensor) -> None:
        pointwise.copy(source, self, target)

    @staticmethod
    def growth(shape: Sequence[int], spans: Sequence[Spans]) -> Growth:
        return _Growth(shape, spans)

    follow = staticmethod(follow)


class _Growth:
    def __init__(self, shape: Sequence[int], spans: Sequence[Spans]) -> None:
        self._passes: list[tuple[Launch, int, tuple[int, ...]]] = []
        sizes = list(shape)
        own: dict[str, object]
        for dim, axis in enumerate(spans, 2):
            sources, sizes[dim] = sizes[dim], len(axis.first)
            if np.array_equal(axis.first, np.arange(sources)) and (axis.count == 1).all():
                continue
            if dim + 1 < len(sizes):
                lines, length = math.prod(sizes[: dim + 1]), math.prod(sizes[dim + 1 :])
                variant, own = grow_across(), {"inner": length}
            else:
                lines, length = math.prod(sizes[:dim]), sizes[dim]
                variant, own = grow_along(), {"sliding": table(_sliding_runs(axis, sources))}
            chunk = ceil_div(_CHUNK, length)
            launch = variant.prepare(
                firsts=table(axis.first),
                counts=table(axis.count),
                step=axis.step,
                sources=sources,
                targets=sizes[dim],
                lines=lines,
                chunk=chunk,
                **own,
            )
            self._passes.append((launch, ceil_div(lines, chunk), tuple(sizes)))

    def __call__(self, flags: Tensor) -> Tensor:
        for launch, tasks, shape in self._passes:
            source, flags = flags, flags.new_empty(shape)
            launch(tasks, source=source, target=flags)
        return flags


def _sliding_runs(spans: Spans, sources: int) -> list[bool]:
    whole = len(spans.first) // RUN * RUN
    firsts, counts = (each[:whole].reshape(-1, RUN) for each in (spans.first, spans.count))
    is_inside = firsts[:, -1] + (counts[:, -1] - 1) * spans.step < sources
    return [*(is_inside & ((np.diff(firsts) == 1) & (np.diff(counts) == 0)).all(1)), False]
