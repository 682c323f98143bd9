"""How a convolution is cut into register tiles and tasks: pure functions of problem and target."""

import functools
from typing import NamedTuple

from skimconv.backends.llvm.jit.target import Tile

SLAB_BYTES = 192 << 10  # packed weights that a task keeps in L2 beside the rows passing through
_TASKS_PER_THREAD = 16  # so that the last task, or a core lent elsewhere, costs little
_LEAST_TASK_PRODUCTS = 1 << 17  # about 4 microseconds, the cost of waking a thread
_ROWS_WORTH_PACKING = 192  # packing a panel costs as much as using it for about ten rows


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def cycles_per_step(tile: Tile) -> float:
    """For one input channel: two FMAs or two loads a cycle, and four cycles from sum to sum."""
    return max(tile.rows * tile.vectors / 2, (tile.rows + tile.vectors) / 2 + 0.5, 4)


@functools.lru_cache(maxsize=1024)
def choose_tile(tiles: tuple[Tile, ...], lanes: int, channels: int) -> Tile:
    """The tile that covers `channels` output channels in the fewest cycles a row."""
    return min(tiles, key=lambda tile: cycles_per_row(tile, lanes, channels))


def cycles_per_row(tile: Tile, lanes: int, channels: int) -> float:
    return ceil_div(channels, tile.vectors * lanes) * cycles_per_step(tile) / tile.rows


def gather_block_tiles(taps: int) -> int:
    """As many tiles as have 6 KB of tap tables, so that their rows stay in L1 between panels."""
    return min(max(96 // max(taps, 1), 1), 16)


def reduction_block_tiles(taps: int) -> int:
    """Enough rows to repay loading and storing a tile of sums, with tap tables that fit L2."""
    return min(max(1024 // max(taps, 1), 4), 16)


def repays_copy(channels: int, uses: float) -> bool:
    """Reading channels-first costs a third more per product; a copy, about 250 such thirds."""
    return channels >= 8 and uses >= 250


def repays_pair_walk(share: float, channels_last: bool) -> bool:
    """Adding to memory at every tap is slower than the dense gather, more so channels-first."""
    return share < (0.7 if channels_last else 0.3)


def task_count(products: int, threads: int) -> int:
    """How many tasks `products` multiply-adds are worth."""
    most = threads * _TASKS_PER_THREAD if threads > 1 else 1
    return min(max(products // _LEAST_TASK_PRODUCTS, 1), most)


class Split(NamedTuple):
    """Tasks are each slab of panels with each chunk of rows."""

    slab_panels: int
    slabs: int
    chunk_rows: int
    chunks: int


@functools.lru_cache(maxsize=1024)
def split(
    rows: int, tile_rows: int, panels: int, panel_size: int, size: int, threads: int
) -> Split:
    """Split rows where there are plenty, and panels on small maps, where packing would repeat."""
    tasks = task_count(rows * panels * panel_size, threads)
    fitting = max(SLAB_BYTES // (panel_size * size), 1)
    chunks = min(max(rows // _ROWS_WORTH_PACKING, 1), tasks)
    slab_panels = min(fitting, max(panels * chunks // tasks, 1))
    slabs = ceil_div(panels, slab_panels)
    chunks = ceil_div(tasks, slabs) if slabs < 4 * threads else min(chunks, ceil_div(tasks, slabs))
    chunk_rows = ceil_div(ceil_div(rows, chunks), tile_rows) * tile_rows
    return Split(ceil_div(panels, slabs), slabs, chunk_rows, ceil_div(rows, chunk_rows))


def split_reduction(
    rows: int, panels: int, panel_size: int, size: int, threads: int
) -> tuple[int, int]:
    """Panels in a slab, and parts of the rows. Each part costs a copy of the weight gradient."""
    tasks = min(task_count(rows * panels * panel_size, threads), 4 * threads)
    fitting = max(SLAB_BYTES // (panel_size * size), 1)
    most_parts = max(rows // (4 * _ROWS_WORTH_PACKING), 1)
    slabs = ceil_div(panels, min(fitting, max(panels * most_parts // tasks, 1)))
    parts = min(ceil_div(tasks, slabs), max(most_parts, ceil_div(min(tasks, threads), slabs)))
    return ceil_div(panels, slabs), parts
