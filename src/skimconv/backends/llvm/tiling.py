"""How a convolution is cut into register tiles and tasks: pure functions of problem and machine."""

from typing import NamedTuple

import torch

from skimconv.core.machine import Machine, Tile
from skimconv.geometry import Geometry, Phase

_SLAB_SHARE = (
    3 / 8
)  # of L2, for the packed weights that a task keeps beside the rows passing through
_TASKS_PER_THREAD = 16  # so that the last task, or a core lent elsewhere, costs little
_LEAST_TASK_PRODUCTS = 1 << 17  # about 4 microseconds, the cost of waking a thread
_ROWS_WORTH_PACKING = 192  # packing a panel costs as much as using it for about ten rows


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def cycles_per_step(tile: Tile) -> float:
    """For one input channel: two FMAs or two loads a cycle, and four cycles from sum to sum."""
    return max(tile.rows * tile.vectors / 2, (tile.rows + tile.vectors) / 2 + 0.5, 4)


def cycles_per_row(tile: Tile, lanes: int, channels: int) -> float:
    return ceil_div(channels, tile.vectors * lanes) * cycles_per_step(tile) / tile.rows


def direct_block_tiles(taps: int) -> int:
    """As many tiles as have 6 KB of tap tables, so that their rows stay in L1 between panels."""
    return min(max(96 // max(taps, 1), 1), 16)


def reduction_block_tiles(taps: int) -> int:
    """Enough rows to repay loading and storing a tile of sums, with tap tables that fit L2."""
    return min(max(1024 // max(taps, 1), 4), 16)


def task_count(products: int, threads: int) -> int:
    """How many tasks `products` multiply-adds are worth."""
    most = threads * _TASKS_PER_THREAD if threads > 1 else 1
    return min(max(products // _LEAST_TASK_PRODUCTS, 1), most)


class Split(NamedTuple):
    """Tasks are each slab of panels with each chunk of rows."""

    slab_panels: int
    chunk_rows: int
    chunks: int
    tasks: int


class Tiling(NamedTuple):
    """Weights as `panels` of `panel_size` elements, each one register tile wide."""

    tile: Tile
    width: int
    panels: int
    panel_size: int
    panel_bytes: int
    fitting: int  # the most panels in a slab

    def split(self, rows: int, threads: int, is_packed: bool = False) -> Split:
        """Split rows where there are plenty; on small maps, where packing would repeat, panels.

        With `is_packed` no task packs, so slabs are as large as fit.
        """
        tasks = task_count(rows * self.panels * self.panel_size, threads)
        chunks = min(max(rows // _ROWS_WORTH_PACKING, 1), tasks)
        slabs = ceil_div(self.panels, self.fitting) if is_packed else self._slabs(tasks, chunks)
        if slabs < 4 * threads or chunks * slabs > tasks:
            chunks = ceil_div(tasks, slabs)
        chunk_rows = ceil_div(rows, chunks * self.tile.rows) * self.tile.rows
        chunks = ceil_div(rows, chunk_rows)
        return Split(ceil_div(self.panels, slabs), chunk_rows, chunks, slabs * chunks)

    def split_reduction(self, rows: int, threads: int) -> Split:
        """For the weight gradient, where each chunk of rows costs a copy of the result."""
        tasks = min(task_count(rows * self.panels * self.panel_size, threads), 4 * threads)
        most = max(rows // (4 * _ROWS_WORTH_PACKING), 1)
        slabs = self._slabs(tasks, most)
        chunks = min(ceil_div(tasks, slabs), max(most, ceil_div(min(tasks, threads), slabs)))
        return Split(ceil_div(self.panels, slabs), ceil_div(rows, chunks), chunks, slabs * chunks)

    def _slabs(self, tasks: int, chunks: int) -> int:
        return ceil_div(self.panels, min(self.fitting, max(self.panels * chunks // tasks, 1)))


def tiling(
    machine: Machine,
    dtype: torch.dtype,
    groups: int,
    outputs: int,
    depth: int,
    slab_share: float = _SLAB_SHARE,
    tile: Tile | None = None,
) -> Tiling:
    """For `outputs` channels in all, each a bias and a sum of `depth` products."""
    lanes = machine.lanes(dtype)
    tile = tile or min(
        machine.tiles_for(dtype), key=lambda tile: cycles_per_row(tile, lanes, outputs // groups)
    )
    width = tile.vectors * lanes
    panels, panel_size = groups * ceil_div(outputs // groups, width), (1 + depth) * width
    panel_bytes = panel_size * machine.vector_bytes // lanes
    fitting = min(max(int(slab_share * machine.l2_bytes) // panel_bytes, 1), panels)
    return Tiling(tile, width, panels, panel_size, panel_bytes, fitting)


MAX_TAPS = 2**28  # each takes about 100 bytes while the tables are made
MAX_PHASES = 2**18  # each takes a third of a millisecond to prepare


def checked_phases(geometry: Geometry) -> tuple[Phase, ...]:
    if geometry.taps > MAX_TAPS:
        raise ValueError(
            f"weight has a kernel of {[axis.kernel for axis in geometry.axes]}, which is "
            f"{geometry.taps} taps, but the generated kernels take at most 2^28 in a dense "
            "weight: use a PrunedWeight"
        )
    if (phases := geometry.most_phases) > MAX_PHASES:
        raise ValueError(
            f"stride is {[axis.stride for axis in geometry.axes]} and has {phases} phases, but "
            "the generated kernels take at most 2^18 in a transposed convolution or an input's "
            'gradient: use smaller strides in turn, or sc.backend("torch")'
        )
    return geometry.phases()
