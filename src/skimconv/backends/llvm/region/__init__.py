"""Index work: the active positions of a mask as a list of rows."""

import itertools
import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm.region.kernel import (
    RUN,
    count_active,
    grow_across,
    grow_along,
    list_active,
)
from skimconv.backends.llvm.tiling import Split, Tiling, ceil_div
from skimconv.core.layout import rows_of
from skimconv.geometry import Phase, Spans
from skimconv.jit import threads
from skimconv.jit.kernel import Launch
from skimconv.jit.plans import planned
from skimconv.jit.tables import table

_CHUNK = 1 << 16  # bytes of mask in a task: a few microseconds, enough to be worth a thread
_SHORT_AXIS = 16
_MOST_SORTED_ROWS = 1 << 17
_SORTED_TOGETHER = 768  # rows, whose inputs stay in L2 while their kinds take turns


@planned
def _launches() -> tuple[Launch, Launch]:
    return count_active().prepare(chunk=_CHUNK), list_active().prepare(chunk=_CHUNK)


class ActiveRows:
    """The non-zero positions of booleans [N, 1, *spatial], numbered in row-major order.

    They are counted at once, since the count chooses the route, and listed only on demand.
    """

    def __init__(self, flags: Tensor) -> None:
        self.flags = flags.contiguous()
        self._tasks = -(-flags.numel() // _CHUNK)
        counts = array("q", [0]) * self._tasks
        count, self._list = _launches()
        count(self._tasks, flags=self.flags, counts=counts, size=flags.numel())
        self._starts = array("q", itertools.accumulate(counts, initial=0))
        self._listed: Tensor | None = None
        self.count = self._starts[-1]

    @property
    def share(self) -> float:
        return self.count / self.flags.numel()

    def listed(self) -> Tensor:
        if self._listed is None:
            self._listed = self.flags.new_empty(self.count, dtype=torch.int64)
            self._list(
                self._tasks,
                flags=self.flags,
                starts=self._starts,
                rows=self._listed,
                size=self.flags.numel(),
            )
        return self._listed

    def of(self, phase: Phase) -> "ActiveRows":
        """Those that are rows of `phase`, in its numbering."""
        flags = rows_of(self.flags, phase)
        return self if flags is self.flags else ActiveRows(flags)


def by_border(phase: Phase, batch: int) -> Tensor | None:
    """All rows, ordered so that neighbours have the same taps on padding; None if not worth it.

    A tile skips only the taps that none of its rows has. On short axes most tiles of consecutive
    rows hold a border row, and a tenth to a third of their products would be with zeros.
    """
    is_short = len(phase.legs[-1].rows) <= _SHORT_AXIS and batch * phase.rows <= _MOST_SORTED_ROWS
    if not is_short or phase.padding_mode != "zeros" or phase.taps <= 1:
        return None
    kinds = np.zeros(batch, np.int64)
    for leg in phase.legs:
        starts = leg.origin + np.arange(len(leg.rows)) * leg.step
        low, high = np.sort([starts, starts + (len(leg.taps) - 1) * leg.reach], axis=0)
        overhang = np.minimum(low, 0) + np.maximum(high - (leg.size - 1), 0)
        distinct, kind = np.unique(overhang, return_inverse=True)
        kinds = np.add.outer(kinds * len(distinct), kind).ravel()
    if not kinds.any():
        return None
    return torch.from_numpy(np.lexsort([kinds, np.arange(len(kinds)) // _SORTED_TOGETHER]))


class Step(NamedTuple):
    """A kernel prepared for the rows of one phase, and how to run it on all of them."""

    phase: Phase
    tiling: Tiling
    launch: Launch
    order: Tensor | None
    row_count: int
    split: Split


def step_over(phase: Phase, batch: int, tiling: Tiling, launch: Launch) -> Step:
    rows = batch * phase.rows
    return Step(
        phase, tiling, launch, by_border(phase, batch), rows, tiling.split(rows, threads.count())
    )


_TASK_BYTES = 1 << 16


class Growth:
    """For contiguous booleans of `shape`, [N, 1, *spatial], and the spans of each spatial axis."""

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
            chunk = ceil_div(_TASK_BYTES, length)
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
        """The grown mask; `flags` itself if every position reads only its own."""
        for launch, tasks, shape in self._passes:
            source, flags = flags, flags.new_empty(shape)
            launch(tasks, source=source, target=flags)
        return flags


def _sliding_runs(spans: Spans, sources: int) -> list[bool]:
    whole = len(spans.first) // RUN * RUN
    firsts, counts = (each[:whole].reshape(-1, RUN) for each in (spans.first, spans.count))
    is_inside = firsts[:, -1] + (counts[:, -1] - 1) * spans.step < sources
    return [*(is_inside & ((np.diff(firsts) == 1) & (np.diff(counts) == 0)).all(1)), False]
