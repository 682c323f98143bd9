"""The active positions of a mask as a list of rows. Nothing here waits for the device."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from skimconv.backends.triton.arguments import as_map, index_type
from skimconv.backends.triton.launch import ceil_div, launch
from skimconv.backends.triton.pool import as_boxes
from skimconv.backends.triton.pool.kernel import Boxes, grow
from skimconv.backends.triton.region.kernel import count_active, list_active
from skimconv.core.layout import rows_of
from skimconv.geometry import Phase, Spans

_RUN = 1024  # flags in a step, and the most programs
_ALIGNED_BYTES = 16  # Triton would compile anew for a mask that starts elsewhere


class ActiveRows:
    """The non-zero positions of booleans [N, 1, *spatial], numbered in row-major order."""

    share = None

    def __init__(self, flags: Tensor) -> None:
        self.flags = flags.contiguous()
        if self.flags.data_ptr() % _ALIGNED_BYTES:
            self.flags = self.flags.clone()

    @property
    def count(self) -> Tensor:
        return self._compacted[1]

    def listed(self) -> Tensor:
        """As long as the mask; only the first `count` mean anything."""
        return self._compacted[0]

    @cached_property
    def _compacted(self) -> tuple[Tensor, Tensor]:
        flags, size, index = self.flags, self.flags.numel(), index_type(self.flags)
        parts = max(min(ceil_div(size, _RUN), _RUN), 1)
        dtype = torch.int32 if index == tl.int32 else torch.int64
        counts, listed, counted = (flags.new_empty(n, dtype=dtype) for n in (parts, size, 1))
        shared = {"flags": flags, "counts": counts, "size": size, "INDEX": index, "RUN": _RUN}
        launch(count_active, parts, flags.device, **shared)
        launch(list_active, parts, flags.device, listed=listed, counted=counted, **shared)
        return listed, counted

    def of(self, phase: Phase) -> "ActiveRows":
        """Those that are rows of `phase`, in its numbering."""
        flags = rows_of(self.flags, phase)
        return self if flags is self.flags else ActiveRows(flags)


def row_arguments(active: ActiveRows | None, total: int) -> dict[str, Any]:
    """For a kernel that takes the active rows, or all `total`."""
    listed, counted = (None, None) if active is None else (active.listed(), active.count)
    return {"listed": listed, "counted": counted, "total": total}


_POSITIONS = 512
_MOST_CELLS = 64  # in one launch; a larger box is grown some axes at a time


def _unchanged(size: int) -> Spans:
    return Spans(np.arange(size), np.ones(size, np.int64), 1)


class Growth:
    """For contiguous booleans of `shape`, [N, 1, *spatial], and the spans of each spatial axis."""

    def __init__(self, shape: Sequence[int], spans: Sequence[Spans]) -> None:
        self._passes: list[tuple[list[Spans], list[int]]] = []
        self._boxes: dict[torch.device, list[Boxes]] = {}
        sizes, cells = list(shape[2:]), math.inf
        for number, axis in enumerate(spans):
            if np.array_equal(axis.first, np.arange(sizes[number])) and (axis.count == 1).all():
                continue
            longest = max(int(axis.count.max()), 1)
            if (cells := cells * longest) > _MOST_CELLS:
                self._passes.append((list(map(_unchanged, sizes)), list(sizes)))
                cells = longest
            self._passes[-1][0][number], sizes[number] = axis, len(axis.first)

    def __call__(self, flags: Tensor) -> Tensor:
        """The grown mask; `flags` itself if every position reads only its own."""
        device = flags.device
        if device not in self._boxes:
            self._boxes[device] = [as_boxes(*each, device) for each in self._passes]
        for boxes in self._boxes[device]:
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
