"""Copies between strips and a map of any strides. A task is a strip."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from skimconv.backends.llvm import plan
from skimconv.backends.llvm.plan import Launches, Work
from skimconv.backends.llvm.transpose import transposed
from skimconv.core.cache import lazy
from skimconv.core.layout import TensorSpec
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost
from skimconv.core.problem import Restriping
from skimconv.core.region import Region
from skimconv.core.strips import WORD, words_for
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import CACHE_LINE, Launch, kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.tables import table
from skimconv.jit.types import F32, I32, I64, INTEGER_OF_BITS, Type
from skimconv.jit.values import Value, where

_SQUARE_CYCLES, _ELEMENT_CYCLES = 12.0, 4.0  # for each vector of a square, and each element else
_SHARED_CACHE = 8  # in L2s, that a thread can count on
_SHARED_CYCLES, _MEMORY_CYCLES = 7.0, 16.0  # for each cache line


def spill_cycles(x: TensorSpec, machine: Machine) -> float:
    """For each vector of a map that is too large to stay in L2."""
    size = x.elements * x.dtype.itemsize / (machine.l2_bytes * machine.threads)
    each = 0 if size <= 1 else _SHARED_CYCLES if size <= _SHARED_CACHE else _MEMORY_CYCLES
    return each * machine.vector_bytes / CACHE_LINE


@kernel
def restripe(b: Builder, ELEMENT: Type, IS_INTO: bool, BY_SQUARES: bool) -> None:
    """`pixels` has the offset in `map` of each lane of each position; negative for none."""
    given, striped = b.pointer("map", ELEMENT), b.pointer("strips", I32)
    channels, words, positions, map_channel = b.integers("channels words positions map_channel")
    dump, lanes, per_word = b.scratch("dump", ELEMENT), b.lanes(F32), WORD // ELEMENT.size
    pitch, spare = positions * lanes, (given if IS_INTO else dump).address

    def places(position: Value, first: Pointer) -> Iterator[Pointer]:
        offsets = b.pointer("pixels", I64) + (strip * pitch + position * lanes)
        for offset in (offsets[lane] for lane in range(lanes)):
            yield Pointer.at(where(offset < 0, spare, (first + offset).address), ELEMENT)

    with b.tasks() as strip:
        own = striped + strip * words * pitch
        if BY_SQUARES:
            with b.loop(positions) as position:
                pixels = [each.view(I32) for each in places(position, given)]
                for word, _ in b.cover(words, [lanes]):
                    vectors = [own + ((word + n) * pitch + position * lanes) for n in range(lanes)]
                    ends = [each + word for each in pixels], vectors
                    sources, targets = ends if IS_INTO else ends[::-1]
                    square = transposed([each.load(0, lanes) for each in sources])
                    for target, values in zip(targets, square, strict=True):
                        target.store(0, values)
        else:
            if IS_INTO:  # the last word may be short
                with b.span(0, pitch, lanes) as at:
                    own.store((words - 1) * pitch + at, b.constant(I32 * lanes, 0))
            with b.loop(channels) as channel, b.loop(positions) as position:
                vector = own + (channel // per_word * pitch + position * lanes)
                for lane, pixel in enumerate(places(position, given + channel * map_channel)):
                    element = (vector + lane).view(ELEMENT) + channel % per_word
                    source, target = (pixel, element) if IS_INTO else (element, pixel)
                    target.copy_from(source)


def _goes_by_squares(problem: Restriping) -> bool:
    size = problem.map.shape[1] * problem.map.dtype.itemsize
    return not problem.map.is_planar and size % WORD == 0 and size >= WORD * problem.strips.lanes


class Restripe(Launches[Restriping, Sequence[Tensor]]):
    name, solves, skips, prefers_planar = "restripe", Restriping, False, False
    route, reason = "per-pixel", "to or from the layout of pruned layers"

    @staticmethod
    def estimate(problem: Restriping, machine: Machine) -> Cost:
        vectors = (
            problem.strips.size(problem.map.shape[1], problem.map.dtype) / machine.vector_bytes
        )
        is_quick = _goes_by_squares(problem)
        cycles = _SQUARE_CYCLES * vectors if is_quick else _ELEMENT_CYCLES * problem.map.elements
        cycles += 2.5 * vectors * spill_cycles(problem.map, machine)  # its lanes lie far apart
        return Cost.flat(plan.CHAINED_SECONDS + machine.seconds(cycles))

    @lazy
    def _launch(self) -> Launch:
        (shape, strides, dtype), layout = self.problem.map, self.problem.strips
        pixels, element = layout.pixels(), INTEGER_OF_BITS[8 * dtype.itemsize]
        offsets = np.tensordot([strides[0], *strides[2:]], pixels, 1)
        return restripe(element, self.problem.is_into, _goes_by_squares(self.problem)).prepare(
            pixels=table(np.where(layout.holds(pixels), offsets, -1)),
            channels=shape[1],
            words=words_for(shape[1], dtype),
            positions=layout.positions,
            map_channel=strides[1],
            dump=shape[1],
        )

    def work(self, inputs: Sequence[Tensor], out: Tensor, region: Region | None) -> Iterator[Work]:
        given, striped = (inputs[0], out) if self.problem.is_into else (out, inputs[0])
        yield self._launch, self.problem.strips.count, {"map": given, "strips": striped}
