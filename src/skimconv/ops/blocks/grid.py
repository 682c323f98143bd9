"""Boxes on a regular grid: finding the active ones, and copying them out and back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from skimconv.backends.torch import blocks as torch_blocks
from skimconv.core import private
from skimconv.ops.blocks import operators
from skimconv.ops.pool import avg_pool, max_pool
from skimconv.select import backend_argument, is_transformed


class Grid(NamedTuple):
    """Along each axis, box `i` has `extent` cells from `offset + i * stride` on."""

    extent: Sequence[int]
    stride: Sequence[int]
    offset: Sequence[int]

    def corners(self, indices: Tensor) -> Tensor:
        """From int64 rows (sample, *grid position) to rows (sample, *first cell)."""
        scale, shift = indices.new_tensor([[1, *self.stride], [0, *self.offset]])
        return torch.addcmul(shift, indices, scale)

    def holds_any(self, flags: Tensor, counts: Sequence[int]) -> Tensor:
        """Whether any of the booleans [N, *spatial] is set, in each of [N, *counts] boxes."""
        return self._pooled(flags.view(torch.uint8).float(), counts, summed=False) > 0

    def sums(self, values: Tensor, counts: Sequence[int]) -> Tensor:
        """The sum of `values` [N, *spatial] in each of [N, *counts] boxes."""
        return self._pooled(values, counts, summed=True)

    def _pooled(self, values: Tensor, counts: Sequence[int], summed: bool) -> Tensor:
        cuts, padding = [], []
        for extent, stride, offset, count, size in zip(
            *self, counts, values.shape[1:], strict=True
        ):
            stop = offset + (count - 1) * stride + extent
            cuts.append(slice(max(offset, 0), max(stop, 0)))
            padding.append((max(-offset, 0), max(stop - size, 0)))
        covered = values[(slice(None), None, *cuts)]
        if not covered.numel() or 0 in counts:
            return values.new_zeros(len(values), *counts)
        if summed:
            return avg_pool(covered, self.extent, self.stride, padding, divisor_override=1)[:, 0]
        return max_pool(covered, self.extent, self.stride, padding)[:, 0]


def gather(x: Tensor, corners: Tensor, extents: Sequence[int]) -> Tensor:
    """The boxes of `x` [N, C, *spatial] as [blocks, C, *extents], with zeros outside it."""
    if is_transformed():
        operators.checked_stack_shape(x, corners, extents)
        return torch_blocks.gather(x, corners, extents)
    return operators.gather_blocks(x, corners, list(extents), backend_argument())


def scatter(stack: Tensor, corners: Tensor, base: Tensor, add: bool, inplace: bool) -> Tensor:
    """`base`, or a copy of it, with each block written or added in order."""
    if private.is_autocasting() and stack.is_floating_point():
        stack = stack.to(base.dtype)  # the layers since the gather have narrowed it
    if inplace:
        return _scatter_in_place(stack, corners, base, add)
    if is_transformed():
        operators.check_scatter(stack, corners, base)
        return torch_blocks.scattered(stack, corners, base, add)
    return operators.scatter_blocks(stack, corners, base, add, backend_argument())


def _scatter_in_place(stack: Tensor, corners: Tensor, base: Tensor, add: bool) -> Tensor:
    for name, tensor in ("stack", stack), ("base", base):
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, but a scatter in place records no gradient: "
                "call it under torch.no_grad(), or scatter onto a copy"
            )
    if is_transformed() or (not torch.compiler.is_compiling() and base.is_neg()):
        return base.copy_(scatter(stack, corners, base, add, inplace=False))
    operators.scatter_blocks_into(stack, corners, base, add, backend_argument())
    return base
