"""How much a stream's latest call recomputed, and where."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from skimconv.compiler.structure import is_ordinary, split

if TYPE_CHECKING:
    from skimconv.models.stream import Recomputed

_LONGEST_SIDE = 480
_MOST_COLOURS = 4


class Picture(NamedTuple):
    number: int  # of the frame, from 0
    frame: Tensor  # grey, [height, width]
    work: Tensor  # the share of the multiply-adds over each of its pixels that were done


def work_of(layers: Sequence[Recomputed]) -> float | None:
    """The share of the multiply-adds that were done; None without a captured convolution."""
    if not (whole := sum(each.multiply_adds for each in layers)):
        return None
    shares = (int(each.flags.count_nonzero()) / max(each.flags.numel(), 1) for each in layers)
    return (
        sum(share * each.multiply_adds for share, each in zip(shares, layers, strict=True)) / whole
    )


def typical(works: Sequence[float]) -> int:
    """Half of all work is in busier frames. A plain median would pick a still one."""
    order, half = sorted(range(len(works)), key=works.__getitem__), sum(works) / 2
    totals = itertools.accumulate(works[n] for n in order)
    return next(n for n, total in zip(order, totals, strict=True) if total >= half)


def picture_of(number: int, inputs: Any, layers: Sequence[Recomputed]) -> Picture | None:
    """Over the first sample of the largest input, if any has spatial axes."""
    maps = [x for x in split(inputs)[0] if is_ordinary(x) and x.ndim > 2 and x.numel()]
    layers = [each for each in layers if each.multiply_adds]
    if not (maps and layers):
        return None
    x = max(maps, key=Tensor.numel)
    has_colours_last = x.ndim == 4 and x.shape[-1] <= _MOST_COLOURS < x.shape[1]
    frame = _plane(x.movedim(-1, 1) if has_colours_last else x)
    scale = min(1.0, _LONGEST_SIDE / max(frame.shape))
    size = [max(1, round(length * scale)) for length in frame.shape]
    work, whole = torch.zeros(size, device="cpu"), sum(each.multiply_adds for each in layers)
    for each in layers:
        work += _resized(_plane(each.flags), size) * (each.multiply_adds / whole)
    return Picture(number, _resized(frame, size), work)


def _plane(x: Tensor) -> Tensor:
    """The first sample's mean over all axes but the last two spatial ones."""
    sample = x[0].cpu().float()
    return sample.flatten(0, -3).mean(0) if sample.ndim > 2 else sample.mean(0, keepdim=True)


def _resized(plane: Tensor, size: list[int]) -> Tensor:
    return F.adaptive_avg_pool2d(plane[None], (size[0], size[1]))[0]
