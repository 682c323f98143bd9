"""Index work: the active positions of a mask as a list of rows."""

import itertools
from array import array
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm.jit import threads
from skimconv.backends.llvm.jit.kernel import Launch
from skimconv.backends.llvm.jit.plans import planned
from skimconv.backends.llvm.kernels.compact import count_active, list_active
from skimconv.backends.llvm.plan import Split, Tiling
from skimconv.geometry import Walk
from skimconv.operands.layout import rows_of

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

    def of(self, walk: Walk) -> "ActiveRows":
        """Those that are rows of `walk`, in its numbering."""
        flags = rows_of(self.flags, walk)
        return self if flags is self.flags else ActiveRows(flags)


def by_border(walk: Walk, batch: int) -> Tensor | None:
    """All rows, ordered so that neighbours have the same taps on padding; None if not worth it.

    A tile skips only the taps that none of its rows has. On short axes most tiles of consecutive
    rows hold a border row, and a tenth to a third of their products would be with zeros.
    """
    is_short = len(walk.legs[-1].rows) <= _SHORT_AXIS and batch * walk.rows <= _MOST_SORTED_ROWS
    if not is_short or walk.padding_mode != "zeros" or walk.taps <= 1:
        return None
    kinds = np.zeros(batch, np.int64)
    for leg in walk.legs:
        starts = leg.origin + np.arange(len(leg.rows)) * leg.step
        low, high = np.sort([starts, starts + (len(leg.taps) - 1) * leg.reach], axis=0)
        overhang = np.minimum(low, 0) + np.maximum(high - (leg.size - 1), 0)
        distinct, kind = np.unique(overhang, return_inverse=True)
        kinds = np.add.outer(kinds * len(distinct), kind).ravel()
    if not kinds.any():
        return None
    return torch.from_numpy(np.lexsort([kinds, np.arange(len(kinds)) // _SORTED_TOGETHER]))


class Step(NamedTuple):
    """A kernel prepared for the rows of one walk, and how to run it on all of them."""

    walk: Walk
    tiling: Tiling
    launch: Launch
    order: Tensor | None
    row_count: int
    split: Split


def step_over(walk: Walk, batch: int, tiling: Tiling, launch: Launch) -> Step:
    rows = batch * walk.rows
    return Step(
        walk, tiling, launch, by_border(walk, batch), rows, tiling.split(rows, threads.count())
    )
