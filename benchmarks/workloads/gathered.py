"""Sparse convolution as one writes it in plain PyTorch: gather, matmul and `index_add_`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Window:
    """Without a stride the layer is submanifold, and `padding` centres the kernel."""

    kernel: tuple[int, ...]
    padding: tuple[int, ...]
    stride: tuple[int, ...] | None = None

    def taps(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*map(range, self.kernel))


class Rules(NamedTuple):
    """For each tap its input rows and output rows, or None where every row meets itself."""

    pairs: list[tuple[Tensor, Tensor] | None]
    outputs: int

    @property
    def pair_count(self) -> int:
        return sum(self.outputs if pair is None else len(pair[0]) for pair in self.pairs)


def rules_of(coords: Tensor, shape: Sequence[int], windows: Sequence[Window]) -> list[Rules]:
    """The rules of a chain of layers. Submanifold layers in a row share theirs."""
    found: list[Rules] = []
    coords = coords.long()
    for before, window in itertools.pairwise([None, *windows]):
        if window.stride:
            rules, coords, shape = _strided(coords, shape, window)
        elif window != before:
            rules = _submanifold(coords, shape, window)
        found.append(rules)
    return found


def keys_of(coords: Tensor, shape: Sequence[int]) -> Tensor:
    """Row-major indices over the batch and the grid."""
    steps = [math.prod(shape[axis:]) for axis in range(len(shape) + 1)]
    return (coords * torch.tensor(steps, device=coords.device)).sum(-1)


def _submanifold(coords: Tensor, shape: Sequence[int], window: Window) -> Rules:
    # On a grid with a margin, a tap is one offset of the key. Half the taps mirror the others.
    padded = [size + margin for size, margin in zip(shape, window.padding, strict=True)]
    keys, rows = keys_of(coords, padded).sort()
    offsets = torch.tensor([(0, *tap) for tap in window.taps()])
    offsets = keys_of(offsets - torch.tensor((0, *window.padding)), padded)
    half = []
    for offset in offsets[: len(offsets) // 2]:
        wanted = keys + offset
        at = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
        hits = (keys[at] == wanted).nonzero().flatten()
        half.append((rows[at[hits]], rows[hits]))
    return Rules([*half, None, *((b, a) for a, b in reversed(half))], len(keys))


def _strided(
    coords: Tensor, shape: Sequence[int], window: Window
) -> tuple[Rules, Tensor, list[int]]:
    axes = list(zip(shape, window.kernel, window.padding, window.stride, strict=True))
    out_shape = [(size + 2 * pad - kernel) // step + 1 for size, kernel, pad, step in axes]
    # For each axis and tap: which rows reach an output, and that output's part of the key.
    reaches, parts = [], []
    for axis, (_, kernel, pad, step) in enumerate(axes):
        shifted = coords[:, 1 + axis] + pad - torch.arange(kernel, device=coords.device)[:, None]
        reaches.append((shifted >= 0) & (shifted % step == 0) & (shifted < out_shape[axis] * step))
        parts.append(shifted // step * math.prod(out_shape[axis + 1 :]))
    samples = coords[:, 0] * math.prod(out_shape)
    inputs, keys = [], []
    for tap in window.taps():
        flags = torch.stack([each[at] for each, at in zip(reaches, tap, strict=True)])
        rows = flags.all(0).nonzero().flatten()
        inputs.append(rows)
        keys.append(sum((p[at][rows] for p, at in zip(parts, tap, strict=True)), samples[rows]))
    reached, outputs = torch.cat(keys).unique(return_inverse=True)
    pairs = zip(inputs, outputs.split([len(rows) for rows in inputs]), strict=True)
    out_coords = torch.stack(torch.unravel_index(reached, (int(coords.max()) + 1, *out_shape)), 1)
    return Rules(list(pairs), len(reached)), out_coords, out_shape


def convolve(features: Tensor, weight: Tensor, rules: Rules) -> Tensor:
    """`weight` is `[K, C, *kernel]`."""
    return _Convolution.apply(features, weight.flatten(2).permute(2, 1, 0).contiguous(), rules)


class _Convolution(torch.autograd.Function):
    """Autograd alone would keep every gathered block, and make a whole gradient for each tap."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor, rules: Rules) -> Tensor:
        ctx.save_for_backward(x, matrices)
        ctx.rules = rules
        y = x.new_zeros(rules.outputs, matrices.shape[2])
        for matrix, pair in zip(matrices, rules.pairs, strict=True):
            if pair is None:
                y.addmm_(x, matrix)
            else:
                y.index_add_(0, pair[1], x.index_select(0, pair[0]) @ matrix)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
        x, matrices = ctx.saved_tensors
        grad_x = torch.zeros_like(x) if ctx.needs_input_grad[0] else None
        grad_matrices = torch.empty_like(matrices)
        for matrix, grad_matrix, pair in zip(matrices, grad_matrices, ctx.rules.pairs, strict=True):
            inputs = x if pair is None else x.index_select(0, pair[0])
            upstream = grad if pair is None else grad.index_select(0, pair[1])
            torch.mm(inputs.T, upstream, out=grad_matrix)
            if grad_x is not None and pair is None:
                grad_x.addmm_(upstream, matrix.T)
            elif grad_x is not None:
                grad_x.index_add_(0, pair[0], upstream @ matrix.T)
        return grad_x, grad_matrices, None
