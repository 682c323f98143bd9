"""Index work: the active positions of a mask as a list of rows."""

import itertools
from array import array

import torch
from torch import Tensor

from skimconv.backends.llvm.kernels.compact import count_active, list_active
from skimconv.geometry import Walk

_CHUNK = 1 << 16  # bytes of mask in a task: a few microseconds, enough to be worth a thread


class ActiveRows:
    """The non-zero positions of booleans [N, 1, *spatial], numbered in row-major order.

    They are counted at once, since the count chooses the route, and listed only on demand.
    """

    def __init__(self, flags: Tensor) -> None:
        self.flags = flags.contiguous()
        self._tasks = -(-flags.numel() // _CHUNK)
        counts = array("q", [0]) * self._tasks
        count_active().launch(
            self._tasks, flags=self.flags, counts=counts, size=flags.numel(), chunk=_CHUNK
        )
        self._starts = array("q", itertools.accumulate(counts, initial=0))
        self._listed: Tensor | None = None
        self.count = self._starts[-1]

    @property
    def share(self) -> float:
        return self.count / self.flags.numel()

    def listed(self) -> Tensor:
        if self._listed is None:
            self._listed = self.flags.new_empty(self.count, dtype=torch.int64)
            list_active().launch(
                self._tasks,
                flags=self.flags,
                starts=self._starts,
                rows=self._listed,
                size=self.flags.numel(),
                chunk=_CHUNK,
            )
        return self._listed


def rows_of(walk: Walk, batch: int, active: ActiveRows | None) -> tuple[Tensor | None, int]:
    """The active rows of `walk`, or None if all are, and how many they are."""
    everything = batch * walk.rows
    if active is None or active.count == active.flags.numel():
        return None, everything
    if everything != active.flags.numel():
        active = ActiveRows(active.flags[(..., *walk.slices)])
    return active.listed(), active.count
