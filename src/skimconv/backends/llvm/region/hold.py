"""Holds the pixels of a map until they move, for all pixels or for a list of them.

A map is [samples, channels, pixels] with any strides, in elements. Channels go by vectors where
every operand has them adjacent. A task is `chunk` rows. Arithmetic is float32 or float64.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from skimconv.backends.llvm import rows as by_rows
from skimconv.core import memory
from skimconv.core.region import Region
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.target import current_machine
from skimconv.jit.types import I8, I64, TYPE_OF, Type
from skimconv.jit.values import Value, intrinsic, minimum


class _Map:
    def __init__(self, b: Builder, name: str, DTYPE: Type) -> None:
        self._start = b.pointer(name, DTYPE)
        strides = b.integers(f"{name}_sample {name}_channel {name}_pixel")
        self._sample, self.channel, self._pixel = strides

    def at(self, sample: Value, pixel: Value, channel: Value) -> Pointer:
        return self._start + (sample * self._sample + pixel * self._pixel + channel * self.channel)


@contextmanager
def _rows(b: Builder) -> Iterator[tuple[Value, Value, Value]]:
    """Each row's number, sample and pixel. `rows` lists them in ascending order, or is None."""
    rows, (count, chunk, pixels) = b.pointer("rows", I64), b.integers("count chunk pixels")
    sample = b.variable(0)
    with b.tasks() as task, b.span(task * chunk, minimum(task * chunk + chunk, count)) as index:
        row = b.variable(index)
        with b.when(rows.is_given):
            row.set(rows[index])
        with b.when((row < sample * pixels) | (row >= (sample + 1) * pixels)):
            sample.set(row // pixels)
        yield row.get(), sample.get(), row - sample * pixels


def _channels(b: Builder, count: Value, lanes: int, *maps: _Map) -> Iterator[tuple[Value, int]]:
    """Use with `for`: the first channel and the width of pieces that may overlap."""
    adjacent = count >= lanes
    for each in maps:
        adjacent = adjacent & (each.channel == 1)
    with b.when(adjacent), b.span(0, count, lanes) as first:
        yield minimum(first, count - lanes), lanes
    with b.when(~adjacent), b.loop(count) as channel:
        yield channel, 1


@kernel
def hold(b: Builder, DTYPE: Type) -> None:
    """Copy to `held`, and set in `changed`, the pixels where a channel of `x` is beyond `limit`.

    NaN on either side is beyond every limit. Other bytes of `changed` are left as they are.
    """
    x, held, changed = _Map(b, "x", DTYPE), _Map(b, "held", DTYPE), b.pointer("changed", I8)
    limit, channels = b.pointer("limit", DTYPE.widened)[0], b.integer("channels")
    with _rows(b) as (row, sample, pixel):
        beyond = b.variable(0)
        for channel, lanes in _channels(b, channels, b.lanes(DTYPE), x, held):
            new, old = (each.at(sample, pixel, channel).load(0, lanes) for each in (x, held))
            is_near = (intrinsic("fabs", new - old) <= limit) | (new == old)
            beyond.set(beyond | (~is_near).lane_bits())
        with b.when(beyond != 0):
            changed[row] = 1
            for channel, lanes in _channels(b, channels, b.lanes(DTYPE), x, held):
                held.at(sample, pixel, channel).copy_from(x.at(sample, pixel, channel), lanes)


def _map(name: str, tensor: Tensor) -> dict[str, Any]:
    flat = tensor.flatten(2)
    strides = zip(("sample", "channel", "pixel"), flat.stride(), strict=True)
    return {name: flat} | {f"{name}_{axis}": stride for axis, stride in strides}


def follow(x: Tensor, within: Region | None, held: Tensor, threshold: float) -> Tensor:
    changed, channels = x.new_zeros((len(x), 1, *x.shape[2:]), dtype=torch.bool), x.shape[1]
    count = changed.numel() if within is None else within.count
    most = by_rows.task_count(count * channels, current_machine())
    tasks, rows = by_rows.shared_out(count, most, within)
    hold(TYPE_OF[x.dtype]).launch(
        tasks,
        changed=changed,
        limit=x.new_full((1,), threshold, dtype=memory.wide_dtype(x)),
        pixels=changed.numel() // len(x),
        channels=channels,
        **rows | _map("x", x) | _map("held", held),
    )
    return changed
