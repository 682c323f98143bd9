"""`Blocks`: runs any dense layers on only the tiles that a mask touches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from skimconv.core.checks import check_mask_dtype, check_memory, check_strided
from skimconv.core.private import eager
from skimconv.ops.arguments import Ints, check_rank, integer, per_axis
from skimconv.ops.blocks import grid
from skimconv.ops.blocks.grid import Grid
from skimconv.ops.pool.rules import check_flags

Halo = int | Sequence[int | Sequence[int]]

_NO_SAMPLE = 1 << 40  # of a filler block, which so lies outside every batch


class Blocks:
    """The tiles of `size` in which `mask` is not all zero, in ascending order.

    Args:
        mask: `[*spatial]`, `[N, *spatial]` or `[N, 1, *spatial]`, of booleans or numbers. One with
            a single sample, or without a batch axis, serves every sample of a batch.
        size: Of a tile. An int, or one for each axis.
        halo: How far the layers look past a tile: the sum of their paddings. An int, or an int or a
            `(before, after)` pair for each axis.
        ndim: The number of spatial axes, if neither `size` nor `halo` is a tuple. By default the
            mask is `[L]`, `[H, W]`, `[N, H, W]` or `[N, 1, *spatial]`.
        round_up: Append blocks of zeros until there are 1, 2, 3, 4, 6, 8, 12, 16, ... or as many as
            the map has tiles, so that dense layers see few batch sizes. `scatter` ignores them.
    """

    @eager
    def __init__(
        self,
        mask: Tensor,
        size: Ints,
        halo: Halo,
        *,
        ndim: int | None = None,
        round_up: bool = False,
    ) -> None:
        check_strided("mask", mask)
        check_flags(round_up=round_up)
        rank = _rank(mask, size, halo, ndim)
        self._size, self._halo = tuple(per_axis("size", size, rank, 1)), _halo_pairs(halo, rank)
        flags = _flags(mask, rank)
        self._batch, self._spatial = len(flags), tuple(flags.shape[1:])
        sides = list(zip(self._size, self._halo, self._spatial, strict=True))
        self._extent = tuple(side + sum(pair) for side, pair, _ in sides)
        tiles = Grid(self._size, self._size, [0] * rank)
        active = tiles.holds_any(flags, [-(-length // side) for side, _, length in sides])
        with torch.inference_mode(False):  # a later backward pass may save the corners
            self._indices = listed = active.nonzero()
            if round_up:
                fillers = min(_rounded(len(listed)), active.numel()) - len(listed)
                filler = listed.new_tensor([_NO_SAMPLE, *[0] * rank])
                listed = torch.cat([listed, filler.expand(fillers, -1)])
            self._tiles = tiles.corners(listed)
            self._boxes = self._tiles - listed.new_tensor([0, *(pair[0] for pair in self._halo)])

    @property
    def size(self) -> tuple[int, ...]:
        return self._size

    @property
    def halo(self) -> tuple[tuple[int, int], ...]:
        """`(before, after)` for each axis."""
        return self._halo

    @property
    def indices(self) -> Tensor:
        """A copy of the active tiles' samples and grid positions, int64 `[tiles, 1 + rank]`."""
        return self._indices.clone()

    def __len__(self) -> int:
        """The blocks in a stack, fillers included; for each sample, if the mask is shared."""
        return len(self._tiles)

    def __repr__(self) -> str:
        return f"Blocks({len(self)} of size {self._size}, halo={self._halo}, in {self._spatial})"

    def gather(self, x: Tensor) -> Tensor:
        """The tiles of `x` `[N, C, *spatial]` with their halo, which is 0 outside `x`.

        Returns `[blocks, C, *(size + halo)]`, channels-last if `x` is and otherwise contiguous.
        """
        return grid.gather(x, self._corners(self._boxes, "x", x), self._extent)

    def scatter(
        self, stack: Tensor, base: Tensor, add: bool = False, inplace: bool = False
    ) -> Tensor:
        """`base` `[N, K, *spatial]` with the blocks of `stack` in place of the active tiles.

        Args:
            stack: `[blocks, K, *size]`, or of the gathered size, and then its halo is dropped.
            base: Gives the values outside the active tiles.
            add: Add the blocks to `base` instead.
            inplace: Update and return `base` rather than a copy. This records no gradient.
        """
        check_strided("stack", stack)
        check_flags(add=add, inplace=inplace)
        corners = self._corners(self._tiles, "base", base)
        leading = corners.shape[0], base.shape[1]
        if stack.shape != (*leading, *self._size):
            if stack.shape != (*leading, *self._extent):
                raise ValueError(
                    f"stack has shape {list(stack.shape)}, but must have {[*leading, *self._size]} "
                    f"(the tiles) or {[*leading, *self._extent]} (with their halo)"
                )
            for axis, side in enumerate(self._size):
                stack = stack.narrow(2 + axis, self._halo[axis][0], side)
        return grid.scatter(stack, corners, base, add, inplace)

    def _corners(self, corners: Tensor, name: str, tensor: Tensor) -> Tensor:
        """`corners` for every sample of `tensor`, which must fit the mask."""
        check_strided(name, tensor)
        if tensor.shape[2:] != self._spatial or self._batch not in (1, tensor.shape[0]):
            wanted = ["N" if self._batch == 1 else self._batch, "C", *self._spatial]
            hint = "" if tensor.ndim == len(wanted) else " (for another rank, give Blocks ndim=)"
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but for this mask it must be "
                f"[{', '.join(map(str, wanted))}]{hint}"
            )
        if tensor.shape[0] == self._batch:
            return corners
        repeated = corners.repeat(tensor.shape[0], 1, 1)
        repeated[..., 0] += torch.arange(tensor.shape[0], device=corners.device)[:, None]
        return repeated.flatten(0, 1)


def _rank(mask: Tensor, size: Ints, halo: Halo, ndim: int | None) -> int:
    lengths = [len(value) for value in (size, halo) if isinstance(value, (tuple, list))]
    if ndim is not None:
        name, rank = "ndim", integer("ndim", ndim, 1)
    elif lengths:
        name, rank = "size or halo", max(lengths)
    else:
        name, rank = "mask", max(mask.ndim - 2, min(mask.ndim, 2))
    check_rank(name, rank)
    return rank


def _halo_pairs(halo: Halo, rank: int) -> tuple[tuple[int, int], ...]:
    entries = list(halo) if isinstance(halo, (tuple, list)) else [halo]
    pairs = [entry if isinstance(entry, (tuple, list)) else (entry, entry) for entry in entries]
    if len(pairs) not in (1, rank) or any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            f"halo is {halo!r}, but needs an int or a (before, after) pair for each of {rank} "
            "spatial axes, or one for all"
        )
    checked = [
        (integer("halo", low, 0, halo), integer("halo", high, 0, halo)) for low, high in pairs
    ]
    return tuple(checked * (rank // len(checked)))


def _flags(mask: Tensor, rank: int) -> Tensor:
    """Booleans [N, *spatial]."""
    leading = mask.shape[:-rank]
    if mask.ndim < rank or leading[1:] not in ((), (1,)):
        raise ValueError(
            f"mask has shape {list(mask.shape)}, but with {rank} spatial axes it must be "
            "[*spatial], [N, *spatial] or [N, 1, *spatial]"
        )
    check_mask_dtype(mask)
    check_memory(mask=mask)
    return mask.bool().reshape(leading[0] if leading else 1, *mask.shape[-rank:])


def _rounded(count: int) -> int:
    """Up to a power of two, or to one and a half times one."""
    step = 1 << max(count.bit_length() - 2, 0)
    return -(-count // step) * step
