"""Grows a mask through the windows of a layer, one axis at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skimconv.geometry import Spans


class _Pass(NamedTuple):
    dim: int
    sources: Tensor  # [longest span, targets]; a shorter span repeats its last
    has_span: Tensor  # [targets, 1, ...]


class Growth:
    """For contiguous booleans of `shape`, [N, 1, *spatial], and the spans of each spatial axis."""

    def __init__(self, shape: Sequence[int], spans: Sequence[Spans]) -> None:
        self._passes: list[_Pass] = []
        for dim, axis in enumerate(spans, 2):
            if np.array_equal(axis.first, np.arange(shape[dim])) and (axis.count == 1).all():
                continue
            taps = np.minimum(np.arange(max(axis.count.max(), 1))[:, None], axis.count - 1)
            sources = (axis.first + taps * axis.step) % shape[dim]  # a span may wrap around
            has_span = (axis.count > 0).reshape(-1, *[1] * (len(shape) - dim - 1))
            self._passes.append(_Pass(dim, torch.from_numpy(sources), torch.from_numpy(has_span)))

    def __call__(self, flags: Tensor) -> Tensor:
        """The grown mask; `flags` itself if every position reads only its own."""
        if self._passes and self._passes[0].sources.device != (device := flags.device):
            self._passes = [_Pass(d, s.to(device), h.to(device)) for d, s, h in self._passes]
        for dim, sources, has_span in self._passes:
            grown = flags.index_select(dim, sources[0])
            for each in sources[1:]:
                grown |= flags.index_select(dim, each)
            flags = grown & has_span
        return flags
