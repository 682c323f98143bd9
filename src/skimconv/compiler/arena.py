"""Packs buffers into one block of memory, where those that are never alive together overlap."""

import math
from collections.abc import Collection, Mapping, Sequence

from skimconv.compiler.graph import Node, Value

_ALIGNMENT = 256  # bytes, as a GPU likes them


def last_reads(nodes: Sequence[Node], kept: Collection[Value]) -> list[list[Value]]:
    """For each node, the values that nothing needs after it."""
    last = {value: node for node in nodes for value in node.inputs if value not in kept}
    return [[v for v in dict.fromkeys(node.inputs) if last.get(v) is node] for node in nodes]


def size_of(value: Value) -> int:
    assert value.dtype is not None
    if value.strips is None:
        size = math.prod(value.shape) * value.dtype.itemsize
    else:
        size = value.strips.size(value.shape[1], value.dtype)
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def offsets(
    nodes: Sequence[Node],
    owners: Mapping[Value, Value],
    kept: Collection[Value],
    is_for_good: bool = False,
) -> dict[Value, int]:
    """In bytes, for each of the `owners`, in whose memory the other values lie.

    The largest go first, each to the lowest place that is free, so the same few stay in cache.
    The `kept` ones live to the end, and with `is_for_good` into the next call.
    """
    lives: dict[Value, range] = {}
    for time, node in enumerate(nodes):
        for value in filter(owners.__contains__, (*node.inputs, node.output)):
            life = lives.get(owners[value], range(time, time))
            lives[owners[value]] = range(
                0 if is_for_good and value in kept else life.start,
                max(life.stop, len(nodes) if value in kept else time + 1),
            )
    taken: list[tuple[int, int, range, Value]] = []
    for owner in sorted(lives, key=size_of, reverse=True):
        life, size, start = lives[owner], size_of(owner), 0
        rivals = [
            (first, stop)
            for first, stop, other, value in taken
            if other.start < life.stop and life.start < other.stop and value.device == owner.device
        ]
        for first, stop in sorted(rivals):
            if first >= start + size:
                break
            start = max(start, stop)
        taken.append((start, start + size, life, owner))
    return {owner: start for start, _, _, owner in taken}
