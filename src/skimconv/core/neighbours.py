"""A neighbour map: the (source row, target row) pairs that each tap of a kernel connects."""

from typing import NamedTuple

from torch import Tensor


class PairMap(NamedTuple):
    """Pairs are grouped by block of `block_rows` targets, then by tap, and there ascend by target.

    A tap connects a target to at most one source, and a source to at most one target. Kernels
    trust a map, so only backends make one, and nothing changes it.
    """

    pairs: Tensor  # int32 [pairs, 2]
    starts: Tensor  # int64 [blocks, taps + 1]: where each tap's pairs begin, and the last's end
    block_rows: int
    sources: int
    targets: int

    @property
    def taps(self) -> int:
        return self.starts.shape[1] - 1
