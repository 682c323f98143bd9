"""Regions on a GPU. Nothing here waits for the device."""

import math
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from skimconv.backends.triton import pointwise
from skimconv.backends.triton.arguments import as_map, index_type
from skimconv.backends.triton.launch import ceil_div, kept, launch
from skimconv.backends.triton.pool import as_boxes
from skimconv.backends.triton.pool.kernel import grow
from skimconv.backends.triton.region.kernel import count_active, list_active
from skimconv.core.cache import lazy
from skimconv.core.region import Growth, Region
from skimconv.geometry import Spans

_RUN = 1024  # flags in a step, and the most programs
_ALIGNED_BYTES = 16  # Triton would compile anew for a mask that starts elsewhere


class TritonRegion(Region):
    counts_on_host = False

    def __init__(self, marks: Tensor, shape: Sequence[int] | None = None) -> None:
        super().__init__(marks, shape)
        if self.flags.data_ptr() % _ALIGNED_BYTES:
            self.flags = self.flags.clone()

    def counted(self) -> Tensor:
        return self._compacted[1]

    def listed(self) -> Tensor:
        """As long as the mask; only the first `counted` mean anything."""
        return self._compacted[0]

    @lazy
    def _compacted(self) -> tuple[Tensor, Tensor]:
        flags, size, index = self.flags, self.flags.numel(), index_type(self.flags)
        parts = max(min(ceil_div(size, _RUN), _RUN), 1)
        dtype = torch.int32 if index == tl.int32 else torch.int64
        counts, listed, counted = (flags.new_empty(n, dtype=dtype) for n in (parts, size, 1))
        shared = {"flags": flags, "counts": counts, "size": size, "INDEX": index, "RUN": _RUN}
        launch(count_active, parts, flags.device, **shared)
        launch(list_active, parts, flags.device, listed=listed, counted=counted, **shared)
        return listed, counted

    def copy(self, source: Tensor, target: Tensor) -> None:
        pointwise.copy(source, self, target)

    @staticmethod
    def growth(shape: Sequence[int], spans: Sequence[Spans]) -> Growth:
        return _Growth(shape, spans)

    @classmethod
    def follow(cls, x: Tensor, within: Region | None, held: Tensor, threshold: float) -> Region:
        return cls(pointwise.follow(x, within, held, threshold))

    measure = staticmethod(pointwise.measure)


_POSITIONS = 512
_MOST_CELLS = 64  # in one launch; a larger box is grown some axes at a time


class _Growth:
    def __init__(self, shape: Sequence[int], spans: Sequence[Spans]) -> None:
        self._passes: list[tuple[list[Spans], list[int]]] = []
        sizes, cells = list(shape[2:]), math.inf
        for number, axis in enumerate(spans):
            if axis.is_identity(sizes[number]):
                continue
            longest = max(int(axis.count.max()), 1)
            if (cells := cells * longest) > _MOST_CELLS:
                self._passes.append((list(map(Spans.identity, sizes)), list(sizes)))
                cells = longest
            self._passes[-1][0][number], sizes[number] = axis, len(axis.first)

    def __call__(self, flags: Tensor) -> Tensor:
        device = flags.device
        for boxes in kept(self, device, lambda: [as_boxes(*each, device) for each in self._passes]):
            source, flags = flags, flags.new_empty((len(flags), 1, *boxes.targets))
            launch(
                grow,
                ceil_div(flags.numel(), _POSITIONS),
                device,
                flags=as_map(source, 1),
                grown=flags,
                boxes=boxes,
                positions=flags.numel(),
                INDEX=index_type(source, flags, boxes.cells),
                POSITIONS=_POSITIONS,
            )
        return flags
