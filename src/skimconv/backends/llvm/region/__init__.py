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
    def _pieces(self) -> dict[str, Any]:
        """The arguments of both passes, after the first."""
        counts = array("q", [0]) * -(-(size := self.flags.numel()) // _PIECE)
        pieces = {"flags": self.flags, "counts": counts, "size": size, "lines": len(counts)}
        _launches(current_target())[0](len(counts), **pieces)
        return pieces

    @lazy
    def count(self) -> int:
        return sum(self._pieces["counts"])

    @lazy
    def _rows(self) -> Tensor:
        rows = self.flags.new_empty(sum(self._pieces["counts"]), dtype=torch.int64)
        _launches(current_target())[1](self._pieces["lines"], rows=rows, **self._pieces)
        return rows

    def listed(self) -> Tensor:
        return self._rows

    def copy(self, source: Tensor, target: Tensor) -> None:
        pointwise.copy(source, self, target)

    @staticmethod
    def growth(shape: Sequence[int], spans: Sequence[Spans]) -> Growth:
        return Growth(shape, spans)

    @classmethod
    def follow(cls, x: Tensor, within: Region | None, held: Tensor, threshold: float) -> Region:
        flags, count = follow(x, held, threshold)
        vars(region := LlvmRegion(flags)).update(flags=flags, count=count)
        return region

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
