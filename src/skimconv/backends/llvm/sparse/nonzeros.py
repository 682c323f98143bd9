"""Decides whether a convolution on sparse input should skip the zeros among its features."""

import functools
from collections.abc import Hashable
from dataclasses import replace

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
# Skipping breaks even at 0.8 and 0.6 on Zen 4; cores with twice its multipliers need fewer.
_MOST_DENSITY, _MOST_DENSITY_IF_NARROW = 0.6, 0.45
_LEAST_PRODUCTS, _LEAST_PRODUCTS_EACH = 1 << 24, 128  # that repay looking at the features
_SAMPLED_ROWS = 64


@functools.lru_cache(maxsize=16)
def one_row(machine: Machine) -> Machine:
    """With the tiles of `conv_of_nonzeros`."""
    most = _PANEL_BYTES // machine.vector_bytes
    return replace(machine, tiles=tuple(Tile(1, most * n // 4) for n in (2, 3, 4)))


def pays_to_skip(
    x: Tensor, weight: Tensor, outputs: int, pairs: int, packed: dict[Hashable, Tensor]
) -> bool:
    """By a regular sample of the rows, so the same input always takes the same way."""
    count, channels = x.shape
    if channels % 2 or min(channels, outputs) < _LEAST_CHANNELS or x.dtype == torch.float64:
        return False
    if pairs * channels * outputs < max(_LEAST_PRODUCTS, _LEAST_PRODUCTS_EACH * x.numel()):
        return False
    is_narrow = outputs < 3 * current_machine().lanes(x.dtype)
    sample, most = x[:: ceil_div(count, _SAMPLED_ROWS)], (_MOST_DENSITY, _MOST_DENSITY_IF_NARROW)
    if int(sample.count_nonzero()) > most[is_narrow] * sample.numel():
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
