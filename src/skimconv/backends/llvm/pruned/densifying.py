"""A pruned weight as a dense one. A task fills a chunk, from its range of the sorted non-zeros."""

import math

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.adapters import least_spread_density
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core import memory
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import Launch, kernel
from skimconv.jit.tables import table
from skimconv.jit.target import current_machine, current_target
from skimconv.jit.types import BOOL, I16, I32, I64, INTEGER_OF_BITS, TYPE_OF, Type
from skimconv.jit.values import Value, intrinsic, minimum, where
from skimconv.operands.pattern import Pattern

_CHUNK = 1 << 13
_PICKED_RUN, _EXPANDED_RUN = 8, 16  # elements, each with a bit of flags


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
def spread(b: Builder, BITS: Type, EXPANDS: bool) -> None:
    """For many ascending values, with a bit of `flags` for each element of the weight.

    Where no instruction `EXPANDS` a run, its byte names a row of `picks` that spreads it.
    """
    values, dense = b.pointer("values", BITS), b.pointer("dense", BITS)
    run, starts = _EXPANDED_RUN if EXPANDS else _PICKED_RUN, b.pointer("starts", I64)
    picks = b.pointer("picks", I32)
    flags, (size, count) = b.pointer("flags", INTEGER_OF_BITS[run]), b.integers("size count")

    def spread_out(packed: Value, bits: Value) -> Value:
        if EXPANDS:
            return packed.unsigned(I32).expanded(bits.cast("bitcast", BOOL * run)).to(BITS)
        picked = picks.load(bits.unsigned(I64) * run, run)
        return where(picked < 0, 0, packed.unsigned(I32).permuted(picked)).to(BITS)

    with b.tasks() as task:
        entry = b.variable(starts[task])
        with b.span(task * _CHUNK, minimum(task * _CHUNK + _CHUNK, size), run) as at:
            bits, is_inside = flags[at // run], entry + run <= count
            with b.when(is_inside):
                dense.store(at, spread_out(values.load(entry, run), bits))
            with b.when(~is_inside):
                last = values.load_where(entry, b.first_lanes(count - entry, run))
                inside = b.first_lanes(minimum(size - at, run), run)
                dense.store(at, spread_out(last, bits), inside)
            entry += intrinsic("ctpop", bits.unsigned(I64))


def _launch(pattern: Pattern, dtype: torch.dtype) -> Launch | bool:
    """False if the values are the weight."""
    size, positions, order = math.prod(pattern.shape), pattern.positions.numpy(), None
    if not (np.diff(positions) > 0).all():
        order = np.argsort(positions)
        positions = positions[order]
    elif len(positions) == size:
        return False
    starts = table(np.searchsorted(positions, np.arange(0, size + _CHUNK, _CHUNK)))
    machine = current_machine()
    if order is None and len(positions) >= least_spread_density(dtype, machine) * size:
        is_kept = np.zeros(size + -size % _EXPANDED_RUN, bool)
        is_kept[positions] = True
        bits = np.arange(256)[:, None] >> np.arange(_PICKED_RUN) & 1
        return spread(INTEGER_OF_BITS[8 * dtype.itemsize], machine.expands).prepare(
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
