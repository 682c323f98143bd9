"""Regions on the CPU: counted, listed, grown and followed by kernels."""

import functools
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.backends.llvm import pointwise
from skimconv.backends.llvm.region.following import follow
from skimconv.backends.llvm.region.growth import Growth, uncounted
from skimconv.backends.llvm.region.kernel import count_active, list_active
from skimconv.core.cache import lazy
from skimconv.core.plan import Choice
from skimconv.core.region import Region
from skimconv.geometry import Spans
from skimconv.jit.kernel import Launch
from skimconv.jit.target import Target, current_target

_PIECE = 1 << 16  # bytes of mask in a task: a few microseconds, enough to be worth a thread


@functools.cache
def _launches(target: Target) -> tuple[Launch, Launch]:
    pieces = {"width": _PIECE, "chunk": 1}
    return count_active().prepare(total=None, **pieces), list_active().prepare(**pieces)


class LlvmRegion(Region):
    """Plans derive others from it through its methods, which a chained one records instead."""

    @lazy
    def count(self) -> int:
        size, (count, self._list) = self.flags.numel(), _launches(current_target())
        self._counts = counts = array("q", [0]) * -(-size // _PIECE)
        count(len(counts), flags=self.flags, counts=counts, size=size, lines=len(counts))
        return sum(counts)

    @lazy
    def _rows(self) -> Tensor:
        flags, rows = self.flags, self.flags.new_empty(self.count, dtype=torch.int64)
        counts, size = self._counts, flags.numel()
        self._list(len(counts), flags=flags, counts=counts, rows=rows, size=size, lines=len(counts))
        return rows

    def listed(self) -> Tensor:
        return self._rows

    def copy(self, source: Tensor, target: Tensor) -> None:
        pointwise.copy(source, self, target)

    @staticmethod
    def growth(shape: Sequence[int], spans: Sequence[Spans]) -> Growth:
        return Growth(shape, spans)

    follow = staticmethod(follow)

    def grown(self, growth: Growth) -> "LlvmRegion":
        return LlvmRegion(growth(self.flags))

    def blank(self, shape: Sequence[int]) -> "LlvmRegion":
        """For a kernel to write as `Flags`."""
        return LlvmRegion(self.flags.new_empty(shape))

    def of_flags(self, flags: Tensor) -> "LlvmRegion":
        """Those that a kernel has written without counting them."""
        return LlvmRegion(flags)

    def arguments(self, name: str) -> dict[str, Any]:
        """Of `Flags`."""
        return uncounted(name, self.flags)

    def launch(self, launch: Launch, tasks: int, **arguments: Any) -> None:
        launch(tasks, **arguments)

    def solve(self, choice: Choice[Any, Tensor], inputs: Any, out: Tensor) -> None:
        """Write these pixels of `out`."""
        if self.count:
            choice.run(inputs, out, self)

    def alarm(self) -> Tensor:
        """A word that is 0 until a kernel sets it."""
        return self.flags.new_zeros(1, dtype=torch.int64)

    def solve_if(
        self, alarm: Tensor, flags: Tensor, choice: Choice[Any, Tensor], inputs: Any, out: Tensor
    ) -> None:
        """For the few pixels that a kernel may have set among `flags`, which were clear."""
        if alarm.item():
            LlvmRegion(flags).solve(choice, inputs, out)
