"""Grows a mask through the windows of a layer."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.triton.arguments import as_map, index_type
from skimconv.backends.triton.boxes import as_boxes
from skimconv.backends.triton.kernels.windows import Boxes, grow
from skimconv.backends.triton.launch import ceil_div, launch
from skimconv.geometry import Spans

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
