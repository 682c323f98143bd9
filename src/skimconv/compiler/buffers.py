"""Chooses each map's layout, and gives it memory."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from skimconv.compiler.graph import Value
from skimconv.compiler.steps import Dense, Pruned, Step
from skimconv.core import memory as allocate
from skimconv.core.layout import strides_of


def planar_values(steps: Sequence[Step]) -> set[Value]:
    """The maps to keep channels-first: those among pruned layers, whose kernel prefers that."""
    gathered = {
        value
        for step in steps
        if isinstance(step, Dense) and not isinstance(step, Pruned)
        for value in step.node.inputs
    }
    planar: set[Value] = set()
    for step in steps:
        inputs, output = step.node.inputs, step.node.output
        if isinstance(step, Pruned) and len(inputs) == 1:
            is_planar = output not in gathered
        elif isinstance(step, Dense):
            is_planar = len(inputs) > 1 and inputs[1] in planar  # as its residual
        else:
            is_planar = bool(inputs) and inputs[0] in planar
        if is_planar:
            planar.add(output)
    return planar


def last_reads(steps: Sequence[Step], kept: Collection[Value]) -> list[list[Value]]:
    """For each step, the values that nothing needs after it."""
    last = {value: step for step in steps for value in step.node.inputs if value not in kept}
    return [[v for v in dict.fromkeys(step.node.inputs) if last.get(v) is step] for step in steps]


def allocated(
    steps: Sequence[Step],
    wanted: Collection[Value],
    released: Sequence[Sequence[Value]],
    planar: Collection[Value],
) -> dict[Value, Tensor]:
    """A buffer for each wanted value. Those that are never alive together share memory."""
    largest: list[Value] = []  # in each block
    free: dict[torch.device | None, list[int]] = defaultdict(list)
    blocks: dict[Value, int] = {}
    for step, dead in zip(steps, released, strict=True):
        if (value := step.node.output) in wanted:
            if not free[value.device]:
                free[value.device].append(len(largest))
                largest.append(value)
            # The latest to be read is the likeliest in cache.
            block = blocks[value] = free[value.device].pop()
            largest[block] = max(largest[block], value, key=_bytes)
        for each in filter(blocks.__contains__, dead):
            free[each.device].append(blocks[each])
    # Zeros, because a kernel may compute beyond a region, and stray subnormals would slow it.
    # Written now, so that no later call pays for the pages when its region first moves there.
    memory = [_memory_for(value).zero_() for value in largest]
    return {
        value: memory[block][: _bytes(value)]
        .view(_dtype(value))
        .as_strided(value.shape, strides_of(value.shape, value not in planar))
        for value, block in blocks.items()
    }


def _memory_for(value: Value) -> Tensor:
    like = torch.empty(0, dtype=torch.uint8, device=value.device)
    return allocate.empty(like, (_bytes(value),), False)


def _dtype(value: Value) -> torch.dtype:
    assert value.dtype is not None
    return value.dtype


def _bytes(value: Value) -> int:
    return math.prod(value.shape) * _dtype(value).itemsize
