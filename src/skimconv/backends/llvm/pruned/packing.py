"""Packs a pattern in the order of the pruned kernel's loops."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from skimconv.backends.llvm.pruned.blocking import Slots
from skimconv.backends.llvm.pruned.kernel import VISITS_AHEAD
from skimconv.backends.llvm.tiling import ceil_div
from skimconv.core.machine import Machine
from skimconv.geometry import Geometry, Phase
from skimconv.geometry.pooling import Integers
from skimconv.jit.tables import table
from skimconv.operands.pattern import Pattern

_BLOCK_SHARE = 3 / 4  # of L1, for patches
_LARGEST_BLOCK_SHARE = 1 / 4  # of L2, for patterns so sparse that visits would dominate
_ENTRIES_PER_VISIT = 12
_SLICE_SHARE = 3 / 8  # of L2, for a slice's tiles; twice that where they stream


class Entries(NamedTuple):
    """The non-zeros that a phase uses, by output and then by input."""

    order: Integers  # their places among the values
    outputs: Integers
    inputs: Integers
    taps: Integers  # numbers of rows of `shifts`
    shifts: Integers  # [taps in use, rank]: each one's number along each leg


def entries_of(pattern: Pattern, geometry: Geometry, phase: Phase) -> Entries:
    kind: Any = np.int32 if math.prod(pattern.shape) * geometry.groups < 2**31 else np.int64
    first, flat = np.divmod(pattern.positions.numpy().astype(kind), geometry.taps)
    first, second = np.divmod(first, pattern.shape[1])
    second += first // (pattern.shape[0] // geometry.groups) * pattern.shape[1]
    used, taps = _distinct(flat, geometry.taps)
    coordinates = np.stack(np.unravel_index(used, pattern.shape[2:]), 1)
    starts, steps = np.array([(leg.taps.start, leg.taps.step) for leg in phase.legs]).T
    shifts, off_phase = np.divmod(coordinates - starts, steps)
    in_phase = ((shifts >= 0) & (off_phase == 0)).all(1)
    order = np.flatnonzero(in_phase[taps]).astype(kind)
    outputs, inputs = (second, first) if geometry.transposed else (first, second)
    pairs = (outputs * (inputs.max(initial=0) + 1) + inputs).take(order)
    if (pairs[1:] < pairs[:-1]).any():
        order = order[np.argsort(pairs, kind="stable")]
    renumbered = np.cumsum(in_phase, dtype=kind) - 1
    found = order, outputs[order], inputs[order], renumbered[taps[order]]
    return Entries._make([*found, shifts[in_phase]])


def _distinct(numbers: Integers, limit: int) -> tuple[Integers, Integers]:
    """Like `np.unique` with the inverse, without sorting where the numbers are small."""
    if limit > len(numbers):
        return np.unique(numbers, return_inverse=True)
    occurs = np.bincount(numbers, minlength=limit) > 0
    return np.flatnonzero(occurs), (np.cumsum(occurs, dtype=numbers.dtype) - 1)[numbers]


def slice_count(outputs: int, tile_bytes: int, groups: int, machine: Machine, streams: bool) -> int:
    """Every slice copies the input again, so there are as few as fit L2 and keep threads level."""
    threads, most_bytes = machine.threads, int(_SLICE_SHARE * machine.l2_bytes) * (1 + streams)
    fewest = ceil_div(outputs * tile_bytes, most_bytes)
    for slices in itertools.count(fewest):
        tasks = slices * groups
        if slices >= outputs or ceil_div(tasks, threads) * threads <= 1.07 * tasks + 0.01:
            break
    return min(slices, outputs)


class Packing(NamedTuple):
    arguments: dict[str, Any]
    slices: int
    values_are_adjacent: bool  # within each visit


def pack(
    entries: Entries,
    slots: Slots,
    inputs: int,
    outputs: int,
    slices: int,
    lanes: int,
    machine: Machine,
) -> Packing:
    """The tables that the kernels walk, and the scratch that they need."""
    count, channel_bytes = len(entries.order), max(len(slots.patch), 1) * machine.vector_bytes
    # With fewer channels than lanes, adjacent ones could not be transposed by squares.
    wanted = max(_ENTRIES_PER_VISIT * inputs * outputs // max(count, 1), lanes)
    usual, largest = _BLOCK_SHARE * machine.l1_bytes, _LARGEST_BLOCK_SHARE * machine.l2_bytes
    block = max(int(usual // channel_bytes), min(wanted, int(largest // channel_bytes)), 1)
    block = min(block if block < lanes else (block + lanes // 4) // lanes * lanes, inputs)
    blocks = ceil_div(inputs, block)

    # Slices are level in non-zeros, and in copying, which costs an output channel a few more.
    numbers = np.arange(1, outputs + 1, dtype=entries.outputs.dtype)
    work = np.searchsorted(entries.outputs, numbers) + np.int64(8) * numbers
    inner = np.searchsorted(work, work[-1] * np.arange(1, slices) / slices)
    cuts = np.array(sorted({0, *inner.tolist(), outputs}))  # `unique` imports for 10 ms
    slice_of = np.repeat(np.arange(len(cuts) - 1), np.diff(cuts))
    block_of, slice_starts = entries.inputs // block, np.arange(len(cuts)) * blocks

    # An output's entries in one block follow one another, so only those runs are sorted.
    is_new = (block_of[1:] != block_of[:-1]) | (entries.outputs[1:] != entries.outputs[:-1])
    sources = np.flatnonzero(np.append(count > 0, is_new))
    lengths, of_runs = np.diff(sources, append=count), entries.outputs[sources]
    keys = (slice_of[of_runs] * blocks + block_of[sources]) * outputs + of_runs
    narrow = np.min_scalar_type(len(cuts) * blocks)  # which NumPy sorts in linear time
    ranks = np.argsort((keys // outputs).astype(narrow), kind="stable")
    keys, sources, lengths = keys[ranks], sources[ranks], lengths[ranks]
    targets = np.append(0, np.cumsum(lengths))
    order = np.repeat((sources - targets[:-1]).astype(entries.order.dtype), lengths)
    order += np.arange(count, dtype=order.dtype)

    first_runs = np.searchsorted(keys, slice_starts * outputs)
    first_entries, visit_keys = (
        targets[first_runs],
        _visits(keys, first_runs, slice_starts, slice_of),
    )
    visit_places, visit_outputs = np.divmod(visit_keys, outputs)
    block_ends = np.flatnonzero(np.diff(visit_places, append=-1)) + 1
    block_places = visit_places[block_ends - 1]
    first_inputs = block_places % blocks * block
    places, visit_starts = entries.order[order], targets[np.searchsorted(keys, visit_keys)]
    in_slice = visit_outputs - cuts[visit_places // blocks]
    visits = np.stack([visit_starts, in_slice, np.pad(places, (0, 1))[visit_starts]], 1)
    are_adjacent = bool(((np.diff(entries.order) == 1) | is_new).all())
    offsets = (entries.inputs - block_of * block) * np.int64(channel_bytes)
    if len(slots.of_taps) > 1 or slots.of_taps.any():
        offsets += (slots.of_taps * machine.vector_bytes)[entries.taps]
    channels = np.minimum(inputs - first_inputs, block)
    tables = {
        "slices": table(
            np.stack([cuts, np.searchsorted(block_places, slice_starts), first_entries], 1)
        ),
        "blocks": table(
            np.stack([first_inputs, channels, np.append(0, block_ends)[:-1], block_ends], 1)
        ),
        "visits": _int32(np.vstack([visits, [[count, 0, 0]] * VISITS_AHEAD])),
        "offsets": _int32(offsets[order]),
        "order": _int32(places),
        "patches": block * len(slots.patch) * lanes,
        "held": int(np.diff(cuts).max()) * len(slots.tile) * lanes,
        "packed": int(np.diff(first_entries).max()),
    }
    return Packing(tables, len(cuts) - 1, are_adjacent)


def _visits(keys: Integers, firsts: Integers, starts: Integers, slice_of: Integers) -> Integers:
    """The sorted `keys`, and every channel's in its slice's first and last used block."""
    is_used, padded = firsts[:-1] < firsts[1:], np.append(keys, 0)
    places = padded[np.stack([firsts[:-1], firsts[1:] - 1])] // len(slice_of)
    ends = np.where(is_used, places, starts[:-1])
    every_channel = ends[:, slice_of] * len(slice_of) + np.arange(len(slice_of))
    merged = np.sort(np.append(keys, every_channel), kind="stable")  # of sorted runs
    return merged.take(np.flatnonzero(np.diff(merged, append=-1)))


def _int32(numbers: Integers) -> torch.Tensor:
    if numbers.max(initial=0) >= 2**31:
        raise ValueError(
            "weight has too many non-zeros or taps in use for the pruned kernel's tables"
        )
    return torch.from_numpy(np.ascontiguousarray(numbers, np.int32))
