"""A depthwise task's block of channels: their weights, biases and gradients, a channel a lane."""

from collections.abc import Iterator
from contextlib import contextmanager

from skimconv.backends.llvm.jit.builder import Builder
from skimconv.backends.llvm.jit.memory import Pointer
from skimconv.backends.llvm.jit.types import I64, Type
from skimconv.backends.llvm.jit.values import Value, ceil_div, minimum, vector_of
from skimconv.backends.llvm.kernels.tiles import clear


class Filters:
    """Tasks are each block of channels with each part of the places.

    `weight` is dense [channel][tap], and packed as [vector][tap][lane] in `tap_order`, the bias
    last. A last vector that would pass the last channel is moved back if `OVERLAPS`; otherwise its
    spare lanes repeat that channel. Either way, lanes that share a channel compute the same.
    A block has a `MULTIPLE` of vectors.
    """

    # Inside `tasks`:
    first: Value  # the block's first channel
    vectors: Value

    def __init__(self, b: Builder, DTYPE: Type, OVERLAPS: bool, MULTIPLE: int = 1) -> None:
        self._b, self._overlaps, self._lanes, WIDE = b, OVERLAPS, b.lanes(DTYPE), DTYPE.widened
        self._multiple = MULTIPLE
        self._weight, self._bias = b.pointer("weight", DTYPE), b.pointer("bias", DTYPE)
        self._grad_weight = b.pointer("grad_weight", WIDE)
        self._grad_bias = b.pointer("grad_bias", WIDE)
        self._tap_order = b.pointer("tap_order", I64)
        self._taps, self.channels, self._block_vectors = b.integers("taps channels block_vectors")
        self._packed, self._totals = b.scratch("weights", WIDE), b.scratch("totals", WIDE)
        self.wants_weight, self.wants_bias = self._grad_weight.is_given, self._grad_bias.is_given

    def first_channel(self, vector: Value) -> Value:
        first = self.first + vector * self._lanes
        return minimum(first, self.channels - self._lanes) if self._overlaps else first

    def weights(self, vector: Value) -> Pointer:
        return self._packed + vector * (self._taps + 1) * self._lanes

    def totals(self, vector: Value) -> Pointer:
        return self._totals + vector * (self._taps + 1) * self._lanes

    def bias(self, vector: Value) -> Value:
        return self.weights(vector).load(self._taps * self._lanes, self._lanes)

    def add_to_bias(self, vector: Value, total: Value) -> None:
        self.totals(vector).add(self._taps * self._lanes, total)

    @contextmanager
    def _vectors(self) -> Iterator[tuple[Value, list[Value]]]:
        with self._b.loop(self.vectors) as vector:
            first = self.first_channel(vector)
            yield vector, [minimum(first + lane, self.channels - 1) for lane in range(self._lanes)]

    @contextmanager
    def tasks(self, *, with_sums: bool = False) -> Iterator[Value]:
        """Yields the task's part, with weights packed; afterwards stores that part's sums."""
        b, lanes = self._b, self._lanes
        blocks = ceil_div(self.channels, self._block_vectors * lanes)
        with b.tasks() as task:
            self.first = task % blocks * self._block_vectors * lanes
            remaining = ceil_div(self.channels - self.first, lanes * self._multiple)
            self.vectors = minimum(remaining * self._multiple, self._block_vectors)
            self._pack()
            if with_sums:
                clear(b, self._totals, self.vectors * (self._taps + 1) * lanes)
            yield task // blocks
            if with_sums:
                self._store_sums(task // blocks * self.channels)

    def _pack(self) -> None:
        b, lanes = self._b, self._lanes
        with self._vectors() as (vector, channels):
            packed, rows = self.weights(vector), [self._weight + c * self._taps for c in channels]
            with b.loop(self._taps) as tap:
                place = self._tap_order[tap]
                packed.store(tap * lanes, vector_of([row[place] for row in rows]))
            clear(b, packed + self._taps * lanes, lanes)
            with b.when(self._bias.is_given):
                packed.store(self._taps * lanes, vector_of([self._bias[c] for c in channels]))

    def _store_sums(self, part_start: Value) -> None:
        b, lanes = self._b, self._lanes
        with self._vectors() as (vector, channels):
            totals = self.totals(vector)
            with b.when(self.wants_weight), b.loop(self._taps) as tap:
                column = self._grad_weight + part_start * self._taps + self._tap_order[tap]
                for lane, channel in enumerate(channels):
                    column[channel * self._taps] = totals[tap * lanes + lane]
            with b.when(self.wants_bias):
                for lane, channel in enumerate(channels):
                    self._grad_bias[part_start + channel] = totals[self._taps * lanes + lane]
