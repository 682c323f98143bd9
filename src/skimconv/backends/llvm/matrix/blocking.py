"""How a product of rows with a matrix is cut into blocks and tasks, and what it fetches ahead."""

from skimconv.backends.llvm import tiling
from skimconv.backends.llvm.matrix.product import Matrix, wide_bytes
from skimconv.backends.llvm.tiles import unrolled
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core.machine import Machine
from skimconv.core.problem import Conv
from skimconv.jit.kernel import CACHE_LINE
from skimconv.jit.types import TYPE_OF

_TASKS_PER_THREAD = 4
_ROWS_WORTH_WEIGHTS = 48  # for each thread, which then reads all weights and only its own rows
_FEWEST_TILES = 8  # of a block for which the weights pass through the cache


class Blocking:
    """With `is_prepared`, a block's rows are computed into scratch. They lie `x_row` apart."""

    def __init__(self, conv: Conv, machine: Machine, x_row: int, is_prepared: bool) -> None:
        self.conv, self.x_row, self._machine, self._is_prepared = conv, x_row, machine, is_prepared
        self._size = wide_bytes(conv.x.dtype)
        sharers = machine.threads if self._shares_rows(conv.positions) else 1
        self.matrix = Matrix.of(conv, machine, ceil_div(conv.positions, sharers))

    def _shares_rows(self, count: int) -> bool:
        """Whether threads share out the rows, and not the panels."""
        conv, machine, each = self.conv, self._machine, count // self._machine.threads
        is_narrow = conv.out.shape[1] < 4 * machine.threads * machine.lanes(conv.x.dtype)
        is_light = conv.weight.elements * self._size <= machine.l2_bytes // 2
        return each >= _ROWS_WORTH_WEIGHTS * (1 if is_light else 4) or (is_narrow and each >= 4)

    def _streams_rows(self, count: int) -> bool:
        """Whether the weights stay in L2 while more rows pass than it holds."""
        matrix, l2 = self.matrix, self._machine.l2_bytes
        passing = count * (matrix.depth + matrix.outputs) * self._size
        return passing > self._machine.threads * l2 // 2 and matrix.elements * self._size <= l2 // 4

    def most_rows(self, streams_rows: bool = False) -> int:
        """Of a block. Rows come back from L3 far more gently than weights do."""
        l1, l2, height = self._machine.l1_bytes, self._machine.l2_bytes, self.matrix.shape.tile.rows
        room = l1 // 4 if streams_rows else l2 // 4 if self._is_prepared else 2 * l2
        tiles = room // (height * self.matrix.depth * self._size)
        return height * max(tiles, 1 if streams_rows else _FEWEST_TILES)

    def _pace(self, block_tiles: int, streams_rows: bool) -> int:
        """Bytes from each prefetch to the next, so that they cover a tile's rows or a panel."""
        matrix, dtype = self.matrix, self.conv.x.dtype
        steps = 2 * ceil_div(matrix.depth, unrolled(TYPE_OF[dtype]))
        if streams_rows:
            size = matrix.shape.tile.rows * self.x_row * dtype.itemsize
            return min(ceil_div(size, steps * matrix.panels), CACHE_LINE)
        size = (1 + matrix.depth) * matrix.shape.tile.vectors * matrix.lanes * self._size
        fits = size <= self._machine.l2_bytes // 2
        return min(ceil_div(size, steps * block_tiles), CACHE_LINE) if fits else 0

    def split(self, count: int) -> tuple[int, dict[str, int]]:
        """The tasks for `count` rows, and their arguments."""
        matrix, threads, streams = self.matrix, self._machine.threads, self._streams_rows(count)
        height = matrix.shape.tile.rows
        most = min(tiling.task_count(count * matrix.elements, threads), _TASKS_PER_THREAD * threads)
        sharers = min(threads, most) if self._shares_rows(count) else 1
        level_blocks = sharers * ceil_div(count, sharers * self.most_rows(streams))
        block_tiles = ceil_div(count, level_blocks * height)
        blocks = ceil_div(count, block_tiles * height)
        chunk_blocks = ceil_div(blocks, most) if sharers > 1 else blocks
        chunks = ceil_div(blocks, chunk_blocks)
        most = min(most, threads) if self._is_prepared else most  # each slab prepares rows again
        slabs = min(matrix.panels, max(most // chunks, 1))
        return chunks * slabs, {
            "chunk": block_tiles * height,
            "chunk_blocks": chunk_blocks,
            "slabs": slabs,
            "pace": self._pace(block_tiles, streams),
            "fetches_rows": int(streams),
        }
