"""Decides whether a convolution on sparse input should skip the zeros among its features."""

from collections.abc import Hashable

import torch
from torch import Tensor

from skimconv.backends.llvm import rows
from skimconv.backends.llvm.sparse.nonzero_kernels import WORD, mark_nonzeros
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core import workspace
from skimconv.core.machine import Machine, Tile
from skimconv.jit.target import current_machine
from skimconv.jit.types import TYPE_OF

_PANEL_BYTES = 256  # of a row of weights, so that those of a word fill half of L1
_LEAST_CHANNELS = 32
_LEAST_VECTORS = 3  # of outputs; with fewer, finding a feature takes longer than multiplying it
_MOST_DENSITY = 0.6  # it breaks even at 0.65 with four vectors of outputs, and at 0.8 with eight
_LEAST_PRODUCTS, _LEAST_PRODUCTS_EACH = 1 << 24, 128  # that repay looking at the features
_SAMPLED_ROWS = 64


def tile_for(outputs: int, machine: Machine) -> Tile:
    """Finding a feature and fetching it take about as long as one more vector."""
    most, needed = _PANEL_BYTES // machine.vector_bytes, ceil_div(4 * outputs, machine.vector_bytes)
    widths = most // 2, most * 3 // 4, most
    return Tile(1, min(widths, key=lambda vectors: ceil_div(needed, vectors) * (vectors + 1)))


def pays_to_skip(
    x: Tensor, weight: Tensor, outputs: int, pairs: int, packed: dict[Hashable, Tensor]
) -> bool:
    """By a regular sample of the rows, so the same input always takes the same way."""
    count, channels = x.shape
    if channels % 2 or min(channels, outputs) < _LEAST_CHANNELS or x.dtype == torch.float64:
        return False
    if pairs * channels * outputs < max(_LEAST_PRODUCTS, _LEAST_PRODUCTS_EACH * x.numel()):
        return False
    machine = current_machine()
    if outputs * (1 + machine.halves_vectors) < _LEAST_VECTORS * machine.lanes(x.dtype):
        return False
    sample = x[:: ceil_div(count, _SAMPLED_ROWS)]
    if int(sample.count_nonzero()) > _MOST_DENSITY * sample.numel():
        return False
    if "is finite" not in packed:
        packed["is finite"] = weight.sum(dtype=torch.float32).isfinite()
    return bool(packed["is finite"])


def marked(x: Tensor) -> Tensor:
    count, channels = x.shape
    tasks, split = rows.in_chunks(count, rows.task_count(x.numel(), current_machine()))
    marks = workspace.empty(x, (ceil_div(channels, WORD), count), torch.int64)
    mark_nonzeros(TYPE_OF[x.dtype]).launch(
        tasks, x=x, marks=marks, rows=count, chunk=split["chunk"], channels=channels
    )
    return marks
