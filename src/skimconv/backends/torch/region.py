"""Regions in plain PyTorch, whose counting waits for the device, and their pixels in chunks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from skimconv.core.cache import lazy
from skimconv.core.memory import wide_dtype
from skimconv.core.region import Growth, Region
from skimconv.geometry import Spans


class _Pass(NamedTuple):
    dim: int
    sources: Tensor  # [longest span, targets]; a shorter span repeats its last
    has_span: Tensor  # [targets, 1, ...]


class _Growth:
    def __init__(self, shape: Sequence[int], spans: Sequence[Spans]) -> None:
        self._passes: list[_Pass] = []
        for dim, axis in enumerate(spans, 2):
            if axis.is_identity(shape[dim]):
                continue
            taps = np.minimum(np.arange(max(axis.count.max(), 1))[:, None], axis.count - 1)
            sources = (axis.first + taps * axis.step) % shape[dim]  # a span may wrap around
            has_span = (axis.count > 0).reshape(-1, *[1] * (len(shape) - dim - 1))
            self._passes.append(_Pass(dim, torch.from_numpy(sources), torch.from_numpy(has_span)))

    def __call__(self, flags: Tensor) -> Tensor:
        if self._passes and self._passes[0].sources.device != (device := flags.device):
            self._passes = [_Pass(d, s.to(device), h.to(device)) for d, s, h in self._passes]
        for dim, sources, has_span in self._passes:
            grown = flags.index_select(dim, sources[0])
            for each in sources[1:]:
                grown |= flags.index_select(dim, each)
            flags = grown & has_span
        return flags


class TorchRegion(Region):
    @lazy
    def _rows(self) -> Tensor:
        return self.flags.view(-1).nonzero().view(-1)

    def listed(self) -> Tensor:
        return self._rows

    def copy(self, source: Tensor, target: Tensor) -> None:
        torch.where(self.flags, source, target, out=target)

    @staticmethod
    def growth(shape: Sequence[int], spans: Sequence[Spans]) -> Growth:
        return _Growth(shape, spans)

    @classmethod
    def follow(cls, x: Tensor, within: Region | None, held: Tensor, threshold: float) -> Region:
        """Integers and booleans are taken too."""
        wide = wide_dtype(x) if x.is_floating_point() or x.is_complex() else torch.int64
        moved = x.to(wide) - held.to(wide)
        moved = moved.float() if wide == torch.int64 else moved  # whose least has no `abs`
        is_near = (moved.abs() <= threshold) | (x == held)
        changed = ~is_near.all(1, keepdim=True)
        if within is not None:
            changed &= within.flags
        torch.where(changed, x, held, out=held)
        return cls(changed)

    @staticmethod
    def measure(
        x: Tensor, within: Region | None, held: Tensor, energies: Tensor, errors: Tensor
    ) -> None:
        new = x.to(errors.dtype)
        torch.mean(new.square(), 1, keepdim=True, out=energies).nan_to_num_(0, 0)
        torch.mean((new - held).square_(), 1, keepdim=True, out=errors)


# A sample and a coordinate on each spatial axis, as tensors that broadcast together.
Place: TypeAlias = Sequence[Tensor]

# In a chunk's largest temporary. The CPU's should stay in cache; other devices want few calls.
_CPU_ELEMENTS, _DEVICE_ELEMENTS = 1 << 21, 1 << 22
_INDEX_ELEMENTS = 8  # what the coordinates of a pixel take beside its channels
_SIZES = 4  # each a quarter of the one before


class Chunk(NamedTuple):
    place: Place
    real: int  # rows; the others repeat the last of these

    @property
    def size(self) -> int:
        return len(self.place[0])

    def is_real(self) -> Tensor:
        return torch.arange(self.size, device=self.place[0].device) < self.real

    def repeating(self, values: Tensor) -> Tensor:
        """With the same bits in all repeats of a row, so that no order of stores shows."""
        if self.real == self.size:
            return values
        return torch.where(self.is_real()[:, None], values, values[self.real - 1])


def chunks(
    region: Region | None, grid: Sequence[int], pixels: int, channels: int, like: Tensor
) -> Iterator[Chunk]:
    """The active rows of `grid`, [N, *spatial], where each needs `pixels` times `channels`."""
    total = torch.Size(grid).numel()
    count = total if region is None else region.count
    elements = _CPU_ELEMENTS if like.is_cpu else _DEVICE_ELEMENTS
    fitting = max(elements // (max(pixels, 1) * (channels + _INDEX_ELEMENTS)), 1)
    largest = 1 << (min(fitting, total).bit_length() - 1)
    sizes = [max(largest >> 2 * number, 1) for number in range(_SIZES)]
    start = 0
    while start < count:
        size = next((each for each in sizes if 2 * (count - start) > each), sizes[-1])
        rows = torch.arange(start, start + size, device=like.device).clamp_(max=count - 1)
        rows = rows if region is None else region.listed().index_select(0, rows)
        yield Chunk(_unravelled(rows, grid), min(size, count - start))
        start += size


def _unravelled(rows: Tensor, grid: Sequence[int]) -> Place:
    place: list[Tensor] = []
    for size in reversed(grid[1:]):
        place.insert(0, rows % size)
        rows = rows // size
    return rows, *place


def numbered(place: Place, of: Tensor) -> Tensor:
    """The row-major number of each pixel `of` a map."""
    number = place[0]
    for at, size in zip(place[1:], of.shape[2:], strict=True):
        number = torch.add(at, number, alpha=size)
    return number


def read(x: Tensor, place: Place) -> Tensor:
    """The channels at `place`, along a last axis of a fresh tensor."""
    pixels = x.movedim(1, -1)
    if not pixels.is_contiguous():
        return pixels[tuple(place)].contiguous()
    number = numbered(place, x)  # whole rows are copied several times as fast as single elements
    return (
        pixels.view(-1, x.shape[1])
        .index_select(0, number.flatten())
        .view(*number.shape, x.shape[1])
    )


def write(out: Tensor, place: Place, values: Tensor) -> None:
    out.movedim(1, -1).index_put_(tuple(place), values.to(out.dtype))
