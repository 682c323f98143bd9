"""Chooses each map's layout, and gives it memory."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from skimconv.compiler.graph import Node, Value
from skimconv.compiler.instruction import Instruction
from skimconv.core import memory as allocate
from skimconv.core.layout import strides_of


def planar_values(instructions: Sequence[Instruction]) -> set[Value]:
    """The maps to keep channels-first: those among plans that prefer it."""
    dense = [each.node for each in instructions if each.plan.prefers_planar is False]
    read_by_dense, planar = {value for node in dense for value in node.inputs}, set[Value]()
    for each in instructions:
        inputs, output, prefers = each.node.inputs, each.node.output, each.plan.prefers_planar
        if prefers and len(inputs) == 1:
            is_planar = output not in read_by_dense
        elif prefers is not None:
            is_planar = len(inputs) > 1 and inputs[1] in planar  # as its residual
        else:
            is_planar = bool(inputs) and inputs[0] in planar
        if is_planar:
            planar.add(output)
    return planar


def last_reads(nodes: Sequence[Node], kept: Collection[Value]) -> list[list[Value]]:
    """For each node, the values that nothing needs after it."""
    last = {value: node for node in nodes for value in node.inputs if value not in kept}
    return [[v for v in dict.fromkeys(node.inputs) if last.get(v) is node] for node in nodes]


def allocated(
    nodes: Sequence[Node],
    wanted: Collection[Value],
    released: Sequence[Sequence[Value]],
    planar: Collection[Value],
) -> dict[Value, Tensor]:
    """A buffer for each wanted value. Those that are never alive together share memory."""
    largest: list[Value] = []  # in each block
    free: dict[torch.device | None, list[int]] = defaultdict(list)
    blocks: dict[Value, int] = {}
    for node, dead in zip(nodes, released, strict=True):
        if (value := node.output) in wanted:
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
