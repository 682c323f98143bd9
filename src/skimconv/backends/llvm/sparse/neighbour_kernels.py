"""Neighbour maps: look up every tap of every target site in the table of the source sites.

The taps along the last axis mostly share one bucket, and the misses, which most taps are, are found
by testing bits of many sites at once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from skimconv.backends.llvm.sparse.site_table import BITS, END, Table, bit_of, place_of
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import BOOL, I32, I64
from skimconv.jit.values import Value, intrinsic, minimum

_LANES, _WORD = 16, 64  # sites that are tested at once, and that share a word of results


class _Windows:
    """The keys that the taps of a block of sites meet in the other grid.

    Along an axis, coordinate `at` is split as `at * scale + lead = base * divisor + rest`, and a
    tap meets `base + shift` if its `rest` is the same. `axes` has the site's grid size, scale,
    lead, divisor, and the other grid's size and stride. `tap_table` has each tap's sum of shifts as
    a key, then its shift and rest for each axis. Axes are listed from the innermost on.
    """

    # From `move_to`:
    first: Value  # the block's first row
    _rows: Value
    # Inside `words`:
    _key_shift: Value

    def __init__(self, b: Builder) -> None:
        self._b, self._keys = b, b.pointer("keys", I64)
        self._axes, self._tap_table = b.pointer("axes", I64), b.pointer("tap_table", I64)
        self._count, self.block_rows, self._rank = b.integers("count block_rows rank")
        self.taps, self._sample_cells = b.integers("taps sample_cells")
        self._base_keys = b.scratch("base_keys", I64)
        self._coordinates = b.scratch("coordinates", I64)
        self.found = b.scratch("found", I64)
        self._pool, self._used = b.pointer("pool", I64), b.pointer("used", I64)
        self._capacity = b.integer("capacity")

    def move_to(self, block: Value) -> None:
        b = self._b
        self.first = block * self.block_rows
        self._rows = minimum(self._count - self.first, self.block_rows)
        with b.loop(self._rows) as row:
            remaining, key = b.variable(self._keys[self.first + row]), b.variable(0)
            with b.loop(self._rank) as axis:
                size, scale, lead, divisor, _, stride = (self._axes[axis * 6 + n] for n in range(6))
                base, rest = b.variable(remaining % size * scale + lead), b.variable(0)
                remaining.set(remaining // size)
                with b.when(divisor > 1):
                    rest.set(base % divisor)
                    base.set(base // divisor)
                bases, rests = self._along(axis)
                bases[row], rests[row] = base, rest
                key += base * stride
            self._base_keys[row] = key + remaining * self._sample_cells

    def _along(self, axis: Value) -> tuple[Pointer, Pointer]:
        bases = self._coordinates + axis * 2 * self.block_rows
        return bases, bases + self.block_rows

    @contextmanager
    def words(self, tap: Value) -> Iterator[tuple[Value, Value]]:
        """Each word of sites: the first, and a bit for each whose tap falls inside the grid."""
        b, entry = self._b, self._tap_table + tap * (1 + 2 * self._rank)
        self._key_shift = entry[0]
        with b.blocks(0, self._rows, _WORD) as (word, count):

            def is_inside(first: Value) -> Value:
                outside = b.variable(0, I64 * _LANES)
                with b.loop(self._rank) as axis:
                    bases, rests = self._along(axis)
                    at = bases.load(first, _LANES) + entry[1 + axis * 2]
                    other_phase = -(rests.load(first, _LANES) ^ entry[2 + axis * 2])
                    outside.set(outside | at | (self._axes[axis * 6 + 4] - 1 - at) | other_phase)
                return outside >= 0

            yield word, self.test(word, is_inside) & (b.constant(I64, -1) >> (_WORD - count))

    def test(self, word: Value, holds: Callable[[Value], Value]) -> Value:
        """A bit for each site of a word, from a condition on a vector of them."""
        bits = self._b.variable(0)
        with self._b.span(0, _WORD, _LANES) as first:
            bits.set(bits | (holds(word + first).lane_bits() << first))
        return bits.get()

    def keys(self, site: Value, lanes: int = 1) -> Value:
        """What the current tap meets."""
        return self._base_keys.load(site, lanes) + self._key_shift

    @contextmanager
    def each(self, word: Value, chosen: Value) -> Iterator[Value]:
        bits = self._b.variable(chosen)
        with self._b.repeat() as loop:
            loop.only_while(bits != 0)
            yield word + intrinsic("cttz", bits, flag="true")
            bits.set(bits & (bits - 1))

    def has_room(self) -> Value:
        return self._used.shared(0) <= self._capacity

    def keep(self, count: Value) -> Value:
        """Move `found` to the pool, if there is room, and say where. `used` counts it anyway."""
        start = self._used.take(count)
        with self._b.when(start + count <= self._capacity):
            for at, width in self._b.cover(count, (8, 1)):
                (self._pool + start + at).copy_from(self.found + at, width)
        return start


@kernel
def find_pairs(b: Builder) -> None:
    """A task is a block of `Pairs`. A site keeps its last bucket for its next tap."""
    windows, table, starts = _Windows(b), Table(b), b.pointer("starts", I64)
    pairs, rows = windows.found.view(I32), b.pointer("rows", I32)
    tags, bits, ends = (b.scratch(name, I64) for name in ("tags", "bits", "ends"))

    def is_stale(first: Value) -> Value:
        return windows.keys(first, _LANES) >> 6 != tags.load(first, _LANES)

    def exists(first: Value) -> Value:
        return bits.load(first, _LANES) << (~windows.keys(first, _LANES) & 63) < 0

    with b.tasks() as block:
        windows.move_to(block)
        with b.loop(windows.block_rows) as site:
            tags[site] = -1
        count, own_starts = b.variable(0), starts + block * (windows.taps + 1)
        with b.loop(windows.taps) as tap:
            own_starts[tap] = count
            with windows.words(tap) as (word, inside), b.when(inside != 0):
                stale = inside & windows.test(word, is_stale)
                with windows.each(word, stale) as site:
                    table.prefetch(windows.keys(site))
                with windows.each(word, stale) as site:
                    bucket = table.bucket(windows.keys(site))
                    tags[site] = windows.keys(site) >> 6
                    bits[site], ends[site] = bucket[BITS], bucket[END]
                with windows.each(word, inside & windows.test(word, exists)) as site:
                    pairs[count * 2] = rows[place_of(bits[site], ends[site], windows.keys(site))]
                    pairs[count * 2 + 1] = (windows.first + site).to(I32)
                    count += 1
        own_starts[windows.taps] = count
        start = windows.keep(count)
        with b.loop(windows.taps + 1) as tap:
            own_starts[tap] += start


@kernel
def find_keys(b: Builder) -> None:
    """Add to a cleared table every key that some tap meets, and to the pool one for each bucket.

    It gives up once `used` passes the `capacity`, which is half of the table.
    """
    windows, table = _Windows(b), Table(b)
    with b.tasks() as block, b.when(windows.has_room()):
        windows.move_to(block)
        count, is_full = b.variable(0), b.variable(0, BOOL)
        with b.loop(windows.taps) as tap, windows.words(tap) as word, windows.each(*word) as site:
            with b.when(~is_full):
                windows.found[count] = key = windows.keys(site)
                is_new, has_no_room = table.add(key, bit_of(key, b))
                count += is_new.to(I64)
                is_full.set(has_no_room)
        windows.keep(count)
