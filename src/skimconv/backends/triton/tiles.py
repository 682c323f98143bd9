"""Every tuning configuration, and which one a problem gets: pure functions of problem and card.

The sizes follow from the matrix instructions' shapes and the limits on registers and shared
memory. They have not been tuned on a GPU.
"""

from typing import Any, NamedTuple

import torch

from skimconv.backends.triton.launch import Card, ceil_div
from skimconv.core import private

_STEP_BYTES = 128  # of one row in a step of the reduction: a cache line, and the widest swizzle
_SHORTEST_STEP = 16
_LEAST_STEPS = 4  # of a part of a split reduction, which costs a copy of the result
SPARSE_ROWS = 64  # sites that share a list of taps: the fewest that Hopper multiplies at once


class Product(NamedTuple):
    """A tile of a matrix product's result."""

    rows: int
    outputs: int
    warps: int


NARROW, SMALL, WIDE = Product(128, 32, 4), Product(64, 64, 4), Product(128, 128, 8)
SPARSE_NARROW = Product(SPARSE_ROWS, 32, 4)


class Patch(NamedTuple):
    """A tile of a per-channel kernel, for four warps."""

    positions: int
    channels: int


# Four elements for each thread; and one, for kernels that keep many tiles in registers.
PIXELS, PLANES = Patch(16, 32), Patch(128, 4)
FEW_PIXELS, FEW_PLANES = Patch(4, 32), Patch(32, 4)


def product(rows: int, outputs: int, groups: int, dtype: torch.dtype, card: Card) -> Product:
    """For `rows` by `outputs` results in each group."""
    if dtype == torch.float64:
        return SMALL
    if outputs <= NARROW.outputs:
        return NARROW
    wide_tiles = groups * ceil_div(rows, WIDE.rows) * ceil_div(outputs, WIDE.outputs)
    is_filled = outputs > SMALL.outputs and wide_tiles >= card.processors
    return WIDE if is_filled else SMALL


def sparse_product(outputs: int, dtype: torch.dtype) -> Product:
    return SPARSE_NARROW if outputs <= SPARSE_NARROW.outputs or dtype == torch.float64 else SMALL


def patch(is_planar: bool, is_crowded: bool = False) -> Patch:
    if is_crowded:
        return FEW_PLANES if is_planar else FEW_PIXELS
    return PLANES if is_planar else PIXELS


def step(dtype: torch.dtype) -> int:
    return _STEP_BYTES // dtype.itemsize


def sparse_step(inputs: int, dtype: torch.dtype) -> int:
    """A step stays within one tap there, so few channels get the shortest that `tl.dot` takes."""
    return _SHORTEST_STEP if inputs <= _SHORTEST_STEP else step(dtype)


def parts(tiles: int, steps: int, card: Card) -> int:
    """Into how many parts to split a reduction of `steps` steps, for a result of `tiles` tiles."""
    return max(min(ceil_div(card.programs // 2, tiles), steps // _LEAST_STEPS), 1)


def product_options(tile: Product, dtype: torch.dtype, card: Card) -> dict[str, Any]:
    """AMD's matrix units take float32 as it is, and have 64 KB of shared memory."""
    is_tf32 = dtype == torch.float32 and not card.is_amd and private.convolutions_may_use_tf32()
    return {
        "PRECISION": "tf32" if is_tf32 else "ieee",
        "OUTPUTS": tile.outputs,
        "num_warps": tile.warps,
        "num_stages": 2 if card.is_amd else 3,
    }
