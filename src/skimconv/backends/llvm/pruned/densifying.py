"""A pruned weight as a dense one. A task fills a chunk, from its range of the sorted non-zeros."""

import math

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core import memory
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import Launch, kernel
from skimconv.jit.tables import table
from skimconv.jit.target import current_target
from skimconv.jit.types import F32, I8, I16, I32, I64, TYPE_OF, Type
from skimconv.jit.values import intrinsic, minimum, where
from skimconv.operands.pattern import Pattern

_CHUNK = 1 << 13
_RUN = 8  # elements, for a byte of flags
_LEAST_SPREAD_DENSITY = 0.25


@kernel
def place(b: Builder, DTYPE: Type) -> None:
    """dense[task * chunk + places[entry]] = values[order[entry]], and 0 elsewhere.

    Entries ascend by position, and `starts` has each chunk's first. Without `order`, so do
    the `values`.
    """
    values, dense = b.pointer("values", DTYPE), b.pointer("dense", DTYPE)
    starts, order, places = (
        b.pointer("starts", I64),
        b.pointer("order", I64),
        b.pointer("places", I16),
    )
    size, lanes = b.integer("size"), b.lanes(DTYPE)
    with b.tasks() as task:
        target, entries = dense + task * _CHUNK, (starts[task], starts[task + 1])
        for at, width in b.cover(minimum(size - task * _CHUNK, _CHUNK), (lanes, 1)):
            target.store(at, b.constant(DTYPE.widened * width, 0.0))
        with b.when(order.is_given), b.span(*entries) as entry:
            (target + places[entry].to(I64)).copy_from(values + order[entry])
        with b.when(~order.is_given), b.span(*entries) as entry:
            (target + places[entry].to(I64)).copy_from(values + entry)


@kernel
def spread(b: Builder) -> None:
    """For many ascending values: each byte of `flags` names a row of `picks` that spreads them."""
    values, dense, starts = (
        b.pointer("values", F32),
        b.pointer("dense", F32),
        b.pointer("starts", I64),
    )
    flags, picks, (size, count) = (
        b.pointer("flags", I8),
        b.pointer("picks", I32),
        b.integers("size count"),
    )
    with b.tasks() as task:
        entry = b.variable(starts[task])
        with b.span(task * _CHUNK, minimum(task * _CHUNK + _CHUNK, size), _RUN) as at:
            byte = flags[at // _RUN].unsigned(I64)
            picked, is_inside = picks.load(byte * _RUN, _RUN), entry + _RUN <= count
            with b.when(is_inside):
                dense.store(at, where(picked < 0, 0.0, values.load(entry, _RUN).permuted(picked)))
            with b.when(~is_inside):
                last = values.load_where(entry, b.first_lanes(count - entry, _RUN))
                run = where(picked < 0, 0.0, last.permuted(picked))
                dense.store(at, run, b.first_lanes(minimum(size - at, _RUN), _RUN))
            entry += intrinsic("ctpop", byte)


def _launch(pattern: Pattern, dtype: torch.dtype) -> Launch | bool:
    """False if the values are the weight."""
    size, positions, order = math.prod(pattern.shape), pattern.positions.numpy(), None
    if not (np.diff(positions) > 0).all():
        order = np.argsort(positions)
        positions = positions[order]
    elif len(positions) == size:
        return False
    starts = table(np.searchsorted(positions, np.arange(0, size + _CHUNK, _CHUNK)))
    permutes = dtype == torch.float32 and current_target().cpu.has("avx2")
    if order is None and permutes and len(positions) >= _LEAST_SPREAD_DENSITY * size:
        is_kept = np.zeros(size, bool)
        is_kept[positions] = True
        bits = np.arange(256)[:, None] >> np.arange(_RUN) & 1
        return spread().prepare(
            starts=starts,
            flags=torch.from_numpy(np.packbits(is_kept, bitorder="little")),
            picks=torch.from_numpy(np.where(bits, bits.cumsum(1) - 1, -1).astype(np.int32)),
            size=size,
            count=len(positions),
        )
    return place(TYPE_OF[dtype]).prepare(
        starts=starts,
        order=None if order is None else table(order),
        places=torch.from_numpy((positions % _CHUNK).astype(np.int16)),
        size=size,
    )


def densify(values: Tensor, pattern: Pattern) -> Tensor:
    """The dense weight, contiguous. It may share the memory of `values`."""
    values, kept = values.detach().contiguous(), pattern.kept("densify", 2)
    launch = kept.obtain((values.dtype, current_target()), lambda: _launch(pattern, values.dtype))
    if isinstance(launch, bool):
        return values.view(pattern.shape)
    dense = memory.empty(values, pattern.shape, channels_last=False)
    launch(ceil_div(dense.numel(), _CHUNK), values=values, dense=dense)
    return dense
