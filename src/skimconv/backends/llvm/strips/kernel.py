"""A pruned convolution from strips to strips, of float32, bfloat16 or bytes.

    task: a strip by a slice of the output channels
      block of input words, which stays in cache: make its patches, unless the layer is 1 x 1
        output channel: its tile in registers
          word of weights that is not 0: one broadcast; for each position a load and a dot product

A patch is [word][slot][lane], with a slot for each input pixel that a tile meets. So each tap is
an aligned load, and the input of a 1 x 1 layer is its own patch. Between blocks, sums wait in
scratch.
"""

from collections.abc import Sequence

from skimconv.backends.llvm.dots.epilogue import Finish, Form
from skimconv.backends.llvm.pruned.kernel import sum_entries
from skimconv.core.strips import WORD
from skimconv.jit.builder import Builder
from skimconv.jit.dot import dot, sum_type
from skimconv.jit.kernel import kernel
from skimconv.jit.memory import Pointer, narrow, widen
from skimconv.jit.types import F32, I8, I16, I32, I64, INTEGER_OF_BITS, Type
from skimconv.jit.values import Value, Variable, intrinsic, where

OFFSET_UNIT = 8  # bytes, which an address can be scaled by
_MOVED_TOGETHER = 4  # words


def _make_patches(b: Builder, x: Pointer, strip: Value, words: Value, patches: Pointer) -> None:
    """A move brings some lanes of one of the input's vectors to a slot, for every word.

    `first_moves` has the first for each strip and slot, and `moves` the vector's offset in `x`.
    `picks` has the lane that each takes, which is negative for none.
    """
    firsts, moves = b.pointer("first_moves", I64), b.pointer("moves", I64)
    (x_word, slots), picks, lanes = b.integers("x_word slots"), b.pointer("picks", I8), b.lanes(F32)
    padding = b.integer("padding").to(I32).broadcast(lanes)
    for first, count in b.cover(words, (_MOVED_TOGETHER, 1)):
        sources = [(x + (first + n) * x_word).opaque() for n in range(count)]
        targets = [(patches + (first + n) * slots * lanes).opaque() for n in range(count)]
        with b.loop(slots) as slot:
            vectors, own = [b.variable(padding) for _ in sources], firsts + (strip * slots + slot)
            with b.span(own[0], own[1]) as move:
                picked, at = picks.load(move * lanes, lanes).to(I32), moves[move]
                for source, vector in zip(sources, vectors, strict=True):
                    moved = source.load(at, lanes).permuted(picked)
                    vector.set(where(picked >= 0, moved, vector.get()))
            for target, vector in zip(targets, vectors, strict=True):
                target.store(slot * lanes, vector.get())


def _add_products(
    b: Builder, KIND: Type, SLOTS: Sequence[int], sums: list[Variable], block: Pointer, own: Pointer
) -> None:
    """Of the entries from `own[0]` to `own[1]`."""
    weights, offsets, lanes = b.pointer("weights", I32), b.pointer("offsets", I16), b.lanes(F32)

    def add(totals: list[Variable], entry: Value) -> None:
        weight = weights.load(entry, 1, broadcast=lanes)
        start = (block + offsets[entry].unsigned(I64) * (OFFSET_UNIT // WORD)).opaque()
        for total, slot in zip(totals, SLOTS, strict=True):
            total.set(dot(KIND, start.load(slot * lanes, lanes), weight, total.get()))

    sum_entries(b, sums, own[0].to(I64), own[1].to(I64), add)


class _Results:
    """Channels are shifted into their words from the top, and the last one stores those."""

    def __init__(self, b: Builder, FORM: Form, positions: int) -> None:
        self._b, self._form, self._finish, self._lanes = b, FORM, Finish(b, FORM), b.lanes(F32)
        self._words = [b.variable(0, I32 * self._lanes) for _ in range(positions)]

    def store(self, sums: list[Variable], channel: Value, start: Value) -> None:
        b, finish, lanes, OUT = self._b, self._finish, self._lanes, self._form.out
        out, residual, per_word = (
            b.pointer("out", I32),
            b.pointer("residual", I32),
            WORD // OUT.size,
        )
        at, place = start + channel // per_word * (len(sums) * lanes), channel % per_word
        scale, bias = (b.pointer(name, F32)[channel] for name in ("scales", "biases"))
        for number, (total, word) in enumerate(zip(sums, self._words, strict=True)):
            y = finish.scaled(total.get(), scale, bias)
            if self._form.residual:
                bits = residual.load(at + number * lanes, lanes) >> (place * OUT.bits).to(I32)
                added = (
                    bits.view(F32) if OUT == F32 else widen(bits.to(INTEGER_OF_BITS[OUT.bits]), OUT)
                )
                y = finish.with_residual(y, added)
            y = finish.activated(y)
            if OUT == F32:
                word.set(y.view(I32))
            else:
                word.set(intrinsic("fshr", narrow(y, OUT).unsigned(I32), word.get(), OUT.bits))
        with b.when(place == per_word - 1):
            for number, word in enumerate(self._words):
                out.store(at + number * lanes, word.get())


@kernel
def strips(b: Builder, FORM: Form, SLOTS: tuple[int, ...]) -> None:
    """`SLOTS` has that of each position at the first tap. A `residual` lies as `out` does.

    Entries are ordered by block and output channel, and `starts` has the first of each. An entry
    is a word of `weights`, and its place in the block's patches among the `offsets`.
    """
    x, starts, cuts = b.pointer("x", I32), b.pointer("starts", I32), b.pointer("cuts", I64)
    inputs, outputs, block_words, slices = b.integers("inputs outputs block_words slices")
    x_strip, x_word, out_strip = b.integers("x_strip x_word out_strip")
    SUM, lanes, has_patches = sum_type(FORM.x), b.lanes(F32), b.pointer("first_moves", I64).is_given
    patches, waiting = b.scratch("patches", I32), b.scratch("waiting", SUM)
    first_sums, results = b.pointer("first_sums", SUM), _Results(b, FORM, len(SLOTS))
    with b.tasks() as task, b.blocks(0, inputs, block_words) as (first, words):
        strip, cut = task // slices, cuts + task % slices
        own = x + strip * x_strip + first * x_word
        with b.when(has_patches):
            _make_patches(b, x + first * x_word, strip, words, patches)
        block = Pointer.at(where(has_patches, patches.address, own.address), I32).opaque()
        row = first // block_words * outputs
        opens, closes, lowest = first == 0, first + words == inputs, cut[0]
        with b.span(lowest, cut[1]) as channel:
            tile = waiting + (channel - lowest) * (len(SLOTS) * lanes)
            sums = [b.variable(first_sums.load(channel, 1, broadcast=lanes)) for _ in SLOTS]
            with b.when(~opens):
                for number, total in enumerate(sums):
                    total.set(tile.load(number * lanes, lanes))
            _add_products(b, FORM.x, SLOTS, sums, block, starts + (row + channel))
            with b.when(closes):
                results.store(sums, channel, strip * out_strip)
            with b.when(~closes):
                for number, total in enumerate(sums):
                    tile.store(number * lanes, total)
