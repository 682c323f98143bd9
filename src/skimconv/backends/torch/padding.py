"""Padding as a copy, and its adjoint."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from skimconv.geometry import Axis, Geometry


def pad(x: Tensor, geometry: Geometry) -> Tensor:
    """The input of `geometry.padded()`."""
    mode = "constant" if geometry.padding_mode == "zeros" else geometry.padding_mode
    if mode == "constant" or geometry.rank <= 3:
        amounts = [n for axis in geometry.axes[::-1] for n in (axis.before, max(axis.after, 0))]
        return functional.pad(x, amounts, mode).to(x.dtype)  # autocast widens some modes
    for dim, axis in enumerate(geometry.axes, 2):
        x = x.index_select(dim, _sources(axis, mode, x.device))
    return x


def unpad(padded: Tensor, geometry: Geometry) -> Tensor:
    """The adjoint of `pad`: adds the margins to where they came from. Overwrites `padded`."""
    for dim, axis in enumerate(geometry.axes, 2):
        inside = padded.narrow(dim, axis.before, axis.input)
        if geometry.padding_mode != "zeros":
            sources = _sources(axis, geometry.padding_mode, padded.device)
            for start, count in (0, axis.before), (axis.before + axis.input, max(axis.after, 0)):
                margin = padded.narrow(dim, start, count).clone()
                inside.index_add_(dim, sources[start : start + count], margin)
        padded = inside
    return padded


def _sources(axis: Axis, mode: str, device: torch.device) -> Tensor:
    at = torch.arange(-axis.before, axis.input + max(axis.after, 0), device=device)
    return source_of(at, axis.input, mode)


def source_of(at: Tensor, size: int, mode: str) -> Tensor:
    """The cell of an axis that padding shows at each coordinate; for zeros, the nearest."""
    last = size - 1
    if mode == "reflect":
        return last - (last - at.abs()).abs()
    return at % size if mode == "circular" else at.clamp(0, last)


def window(x: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """A box cut from the spatial axes of `x`, with zeros where it passes their ends."""
    amounts: list[int] = []
    for dim, (start, size) in enumerate(zip(starts, sizes, strict=True), 2):
        first = min(max(start, 0), x.shape[dim])
        kept = max(min(start + size, x.shape[dim]) - first, 0)
        x = x.narrow(dim, first, kept)
        before = min(max(-start, 0), size)
        amounts = [before, size - before - kept, *amounts]
    return functional.pad(x, amounts) if any(amounts) else x
