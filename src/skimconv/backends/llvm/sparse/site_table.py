"""A hash table of sites, which all threads fill together.

A site's key is its flat index in the grid. A bucket serves 64 consecutive keys, with a bit for
each. Where a bucket and its rows lie differs from run to run, but no look-up's answer does.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import BOOL, I32, I64
from skimconv.jit.values import Value, intrinsic, minimum, where

BUCKET_WORDS = 4
TAG, BITS, END = range(3)  # key // 64 + 1, or 0 if unused; its sites; the end of their rows
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


class Table:
    """For look-ups, `buckets` must have unused ones."""

    def __init__(self, b: Builder) -> None:
        self._b, self._buckets, self._bits = b, b.pointer("buckets", I64), b.integer("table_bits")
        self.size = b.constant(I64, 1) << self._bits

    def _home(self, key: Value) -> Value:
        return (((key >> 6) + 1) * _GOLDEN) >> (64 - self._bits)

    def prefetch(self, key: Value) -> None:
        self._buckets.prefetch(self._home(key) * BUCKET_WORDS)

    def bucket(self, key: Value) -> Pointer:
        """The key's bucket, or the unused one where it would go."""
        tag, slot = (key >> 6) + 1, self._b.variable(self._home(key))
        with self._b.repeat() as loop:
            found = self._buckets[slot * BUCKET_WORDS + TAG]
            # As one test, since a branch on "unused" alone would be mispredicted all the time.
            loop.only_while(intrinsic("umin", found, found ^ tag).opaque() != 0)
            slot.set((slot + 1) & (self.size - 1))
        return self._buckets + slot * BUCKET_WORDS

    def add(self, key: Value, bits: Value) -> tuple[Value, Value]:
        """Set `bits` in the key's bucket. Whether that is new, and whether the table is full."""
        b, tag = self._b, (key >> 6) + 1
        slot, left, is_new = b.variable(self._home(key)), b.variable(self.size), b.variable(0, BOOL)
        with b.repeat() as loop:
            loop.only_while(left != 0)
            found = b.variable((place := self._buckets + slot * BUCKET_WORDS).shared(TAG))
            with b.when(found == 0):
                is_new.set((before := (place + TAG).claim(tag)) == 0)
                found.set(where(is_new, tag, before))
            with b.when((found == tag) & (place.shared(BITS) & bits != bits)):
                (place + BITS).set_bits(bits)
            loop.only_while(found != tag)
            slot.set((slot + 1) & (self.size - 1))
            left.set(left - 1)
        return is_new.get(), left == 0


def bit_of(key: Value, b: Builder) -> Value:
    return b.constant(I64, 1) << (key & 63)


def place_of(bits: Value, end: Value, key: Value) -> Value:
    """Where the row of a key of that bucket is in `rows`, which has one spare entry first."""
    return end - intrinsic("ctpop", bits >> (key & 63) >> 1)


@contextmanager
def _chunks(b: Builder) -> Iterator[tuple[Pointer, Value, Value]]:
    keys, (count, chunk) = b.pointer("keys", I64), b.integers("count chunk")
    with b.tasks() as task:
        yield keys, task * chunk, minimum(task * chunk + chunk, count)


@kernel
def add_keys(b: Builder) -> None:
    """To a cleared table with room."""
    table = Table(b)
    with _chunks(b) as (keys, start, stop), b.span(start, stop) as row:
        table.prefetch(keys[minimum(row + 8, stop - 1)])
        table.add(keys[row], bit_of(keys[row], b))


@kernel
def reserve_rows(b: Builder) -> None:
    """A bucket's lowest key does so for it. `used` counts the rows, and then the buckets."""
    table, used, owned = Table(b), b.pointer("used", I64), b.scratch("owned", I64)
    with _chunks(b) as (keys, start, stop):
        count, rows = b.variable(0), b.variable(0)
        with b.span(start, stop) as row:
            bucket = table.bucket(keys[row])
            is_lowest = bucket[BITS] & (bit_of(keys[row], b) - 1) == 0
            owned[count] = bucket.address
            count += is_lowest.to(I64)
            rows += where(is_lowest, intrinsic("ctpop", bucket[BITS]), 0)
        end = b.variable(used.take(rows))
        (used + 1).take(count)
        with b.loop(count) as number:
            bucket = Pointer.at(owned[number], I64)
            end += intrinsic("ctpop", bucket[BITS])
            bucket[END] = end


@kernel
def note_rows(b: Builder) -> None:
    table, rows = Table(b), b.pointer("rows", I32)
    with _chunks(b) as (keys, start, stop), b.span(start, stop) as row:
        bucket = table.bucket(keys[row])
        rows[place_of(bucket[BITS], bucket[END], keys[row])] = row.to(I32)


@kernel
def read_buckets(b: Builder) -> None:
    """For a key of each bucket, its `bits`."""
    table, bits, counts = Table(b), b.pointer("bits", I64), b.pointer("counts", I64)
    with _chunks(b) as (keys, start, stop), b.span(start, stop) as number:
        table.prefetch(keys[minimum(number + 8, stop - 1)])
        bits[number] = table.bucket(keys[number])[BITS]
        counts[number] = intrinsic("ctpop", bits[number])


@kernel
def list_keys(b: Builder) -> None:
    """All keys of those buckets, each one's up to its entry of `ends`."""
    bits, ends, listed = (b.pointer(name, I64) for name in ("bits", "ends", "listed"))
    with _chunks(b) as (keys, start, stop), b.span(start, stop) as number:
        left = b.variable(bits[number])
        with b.span(ends[number] - intrinsic("ctpop", left), ends[number]) as at:
            listed[at] = (keys[number] & -64) + intrinsic("cttz", left, flag="true")
            left.set(left & (left - 1))
