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
_MOST_WARPS, _MOST_REGISTERS = 8, 255  # with more warps, a thread could not have so many
_TOO_CROWDED = 3  # for any but the tiny tile, as tests/triton_backend/test_spills.py shows
_FULL_VECTOR_OF_HALVES = 8
_MOST_ADDRESSES = 32  # in one row of a step
_LEAST_STEPS = 4  # of a part of a split reduction, which costs a copy of the result
SPARSE_ROWS = 64  # sites that share a list of taps: the fewest that Hopper multiplies at once


class Product(NamedTuple):
    """A tile of a matrix product's result."""

    rows: int
    outputs: int
    warps: int


NARROW, SMALL, WIDE = Product(128, 32, 8), Product(64, 64, 4), Product(128, 128, 8)
TINY, SPARSE_NARROW = Product(32, 32, 8), Product(SPARSE_ROWS, 32, 4)


class Addresses(NamedTuple):
    """What makes those of a dense product take more registers."""

    are_many: bool  # since loads or stores are not of full vectors
    are_long: bool  # of 64 bits, or from four or more coordinates
    are_folded: bool  # by padding that is not zeros

    @property
    def crowding(self) -> int:
        return self.are_many + 2 * self.are_long + self.are_folded


class Patch(NamedTuple):
    """A tile of a per-channel kernel, for four warps."""

    positions: int
    channels: int


# Four elements for each thread; and one, for kernels that keep many tiles in registers.
PIXELS, PLANES = Patch(16, 32), Patch(128, 4)
FEW_PIXELS, FEW_PLANES = Patch(4, 32), Patch(32, 4)


class Tiling(NamedTuple):
    """How a kernel of matrix products is compiled."""

    tile: Product
    step: int  # of the reduction
    precision: str
    stages: int
    registers: dict[str, int]

    @property
    def options(self) -> dict[str, Any]:
        return {
            "PRECISION": self.precision,
            "OUTPUTS": self.tile.outputs,
            "num_warps": self.tile.warps,
            "num_stages": self.stages,
            **self.registers,
        }


def product(
    rows: int, outputs: int, groups: int, dtype: torch.dtype, card: Card, addresses: Addresses
) -> Tiling:
    """For `rows` by `outputs` results in each group.

    Costly addresses crowd the registers, and so do the factors of float32 where no matrix unit
    takes them. Then each thread gets fewer elements, so that none is spilled.
    """
    precision = _precision(dtype, card, private.convolutions_may_use_tf32())
    is_heavy = _is_unaided(dtype, precision, card) or dtype == torch.float64
    crowding = is_heavy + addresses.crowding
    wide_tiles = groups * ceil_div(rows, WIDE.rows) * ceil_div(outputs, WIDE.outputs)
    if crowding >= _TOO_CROWDED:
        tile = TINY
    elif outputs <= NARROW.outputs and dtype != torch.float64:
        tile = NARROW
    elif outputs > SMALL.outputs and wide_tiles >= card.processors and not crowding:
        tile = WIDE
    else:
        tile = SMALL
    step = _STEP_BYTES // dtype.itemsize
    if crowding:
        tile, step = tile._replace(warps=_MOST_WARPS), max(step // 2, _SHORTEST_STEP)
    is_squeezed = dtype == torch.float64 or (tile is SMALL and precision == "tf32")
    return Tiling(tile, step, precision, _stages(card), registers(is_squeezed, card))


def sparse_product(
    inputs: int, outputs: int, vector: int, dtype: torch.dtype, card: Card, may_use_tf32: bool
) -> Tiling:
    """A step stays within one tap there, so few channels get the shortest that `tl.dot` takes.

    Four warps have registers enough for the small tile only with full vectors of 16-bit numbers.
    """
    precision = _precision(dtype, card, may_use_tf32)
    is_unaided = _is_unaided(dtype, precision, card)
    is_narrow = outputs <= SPARSE_NARROW.outputs or dtype == torch.float64 or is_unaided
    tile = SPARSE_NARROW if is_narrow else SMALL
    if vector < _FULL_VECTOR_OF_HALVES and tile is SMALL:
        tile = tile._replace(warps=_MOST_WARPS)
    longest = min(_STEP_BYTES // dtype.itemsize, _MOST_ADDRESSES * vector)
    step = _SHORTEST_STEP if inputs <= _SHORTEST_STEP or is_unaided else longest
    return Tiling(tile, step, precision, _stages(card), {})


def _precision(dtype: torch.dtype, card: Card, may_use_tf32: bool) -> str:
    """AMD's matrix units take float32 as it is."""
    has_tf32 = not (card.is_amd or card.is_interpreter)
    return "tf32" if dtype == torch.float32 and has_tf32 and may_use_tf32 else "ieee"


def _is_unaided(dtype: torch.dtype, precision: str, card: Card) -> bool:
    """Whether no matrix unit takes the factors, so that a whole step of them is in registers."""
    return dtype == torch.float32 and precision == "ieee" and not card.is_amd


def _stages(card: Card) -> int:
    """AMD's cards have 64 KB of shared memory."""
    return 2 if card.is_amd else 3


def registers(is_squeezed: bool, card: Card) -> dict[str, int]:
    """An option, for where NVIDIA's assembler would spill a few to reach a round number."""
    return {"maxnreg": _MOST_REGISTERS} if is_squeezed and not card.is_amd else {}


def patch(is_planar: bool, is_crowded: bool = False) -> Patch:
    if is_crowded:
        return FEW_PLANES if is_planar else FEW_PIXELS
    return PLANES if is_planar else PIXELS


def parts(tiles: int, steps: int, card: Card) -> int:
    """Into how many parts to split a reduction of `steps` steps, for a result of `tiles` tiles."""
    return max(min(ceil_div(card.programs // 2, tiles), steps // _LEAST_STEPS), 1)
