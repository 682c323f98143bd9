"""The pixels of a map that are to be computed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, TypeAlias

from torch import Tensor

from skimconv.core.cache import lazy
from skimconv.core.layout import rows_of
from skimconv.geometry import Phase, Spans

if TYPE_CHECKING:
    from skimconv.jit.links import Link

# From contiguous flags to those of another map; to themselves if each position reads only its own.
Growth: TypeAlias = Callable[[Tensor], Tensor]


class Region(ABC):
    """The true positions of booleans [N, 1, *spatial], which are *rows* in row-major order.

    Each backend has its own kind, which does the index work, and only when asked. Where the count
    stays on the device, `share` is None: no code may then take the region for empty or for full.
    """

    counts_on_host: ClassVar[bool] = True

    def __init__(self, marks: Tensor, shape: Sequence[int] | None = None) -> None:
        """`marks` are the flags, or broadcast to their `shape`."""
        self.marks, self._shape = marks, shape
        self.derived: dict[Hashable, Region] = {}  # by the plans that have looked at it

    @lazy
    def flags(self) -> Tensor:
        return (self.marks if self._shape is None else self.marks.expand(self._shape)).contiguous()

    @lazy
    def count(self) -> int:
        return int(self.flags.count_nonzero())

    @lazy
    def share(self) -> float | None:
        return self.count / self.flags.numel() if self.counts_on_host else None

    def counted(self) -> Tensor:
        """The count as [1] on the device, without waiting for it."""
        return self.flags.count_nonzero()[None]

    def of(self, phase: Phase) -> Region:
        """Those that are rows of `phase`, in its numbering."""
        flags = rows_of(self.flags, phase)
        return self if flags is self.flags else type(self)(flags)

    def among_own(self, links: Iterable[Link]) -> list[Link]:
        """For a region of a chain: with the links that it needs for them, as they are made."""
        raise NotImplementedError

    @abstractmethod
    def listed(self) -> Tensor:
        """The rows, ascending."""

    @abstractmethod
    def copy(self, source: Tensor, target: Tensor) -> None:
        """Copy these pixels between maps of floats. `target` is dense in either layout."""

    @staticmethod
    @abstractmethod
    def growth(shape: Sequence[int], spans: Sequence[Spans]) -> Growth:
        """For flags of `shape`: a position is set if any in its span along each axis is."""

    @classmethod
    @abstractmethod
    def follow(cls, x: Tensor, within: Region | None, held: Tensor, threshold: float) -> Region:
        """The pixels that moved by more than `threshold`, which it takes into `held`.

        None outside `within` has. NaN on either side is beyond every threshold.
        """

    @staticmethod
    def measure(
        x: Tensor, within: Region | None, held: Tensor, energies: Tensor, errors: Tensor
    ) -> None:
        """Each pixel's mean squares of `x`, or 0 if that is not finite, and of `x - held`.

        Those outside `within` are there already. A chain has kernels of its own for this.
        """
        raise NotImplementedError
