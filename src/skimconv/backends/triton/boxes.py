"""Puts the spans of a pooling or of a mask's growth on a device."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from skimconv.backends.triton.arguments import constant
from skimconv.backends.triton.kernels.windows import Boxes
from skimconv.backends.triton.tables import table
from skimconv.geometry import Spans


def as_boxes(spans: Sequence[Spans], sources: Sequence[int], device: torch.device) -> Boxes:
    longest = tuple(max(int(axis.count.max()), 1) for axis in spans)
    return Boxes(
        targets=tuple(len(axis.first) for axis in spans),
        sources=tuple(sources),
        spans=tuple(table(np.stack([axis.first, axis.count], 1), device) for axis in spans),
        steps=tuple(axis.step for axis in spans),
        longest=longest,
        cells=math.prod(longest),
        RANK=constant(len(spans)),
    )
