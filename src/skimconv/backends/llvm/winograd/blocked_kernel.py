"""Winograd's algorithm for many weights on few squares, which may be dilated.

    task: a block of squares by a slab of panels
      transform the block's patches, unless this thread just did
        panel, each product: its weights, which pass through L1 once, by all tiles of squares
        square: transform back and store

A square's outputs, and its patch's pixels, lie a dilation apart. `tops` and `lefts` list where the
squares start. Weights are [panel][product][input channel][width], with the biases after them all.
Maps are 2-D and have adjacent channels, at least a vector of them.

With a `mask`, `rows` lists the squares. Only their active outputs are stored, and inputs outside
the windows of those count as 0, since they may be stale.
"""

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager

from skimconv.backends.llvm.activation import activate
from skimconv.backends.llvm.tiles import Accumulators
from skimconv.backends.llvm.winograd import transforms
from skimconv.backends.llvm.winograd.contrast import Contrast
from skimconv.core.activation import Activation
from skimconv.core.machine import Tile
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I8, I64, Type
from skimconv.jit.values import Value, minimum, where


@kernel
def winograd_blocked(
    b: Builder, DTYPE: Type, TILE: Tile, SIDE: int, ACTIVATION: Activation, RESIDUAL: bool
) -> None:
    """A `residual` has the strides of `out`."""
    WIDE, lanes, PATCH = DTYPE.widened, b.lanes(DTYPE), SIDE + 2
    WIDTH, PRODUCTS = TILE.vectors * lanes, PATCH**2
    x, out, residual = (b.pointer(name, DTYPE) for name in ("x", "out", "residual"))
    weights = b.pointer("weights", WIDE)
    tops = b.pointer("tops", I64)
    lefts = b.pointer("lefts", I64)
    down, across, squares, block_squares = b.integers("down across squares block_squares")
    inputs, outputs, panels, slabs, pace = b.integers("inputs outputs panels slabs pace")
    gaps, befores = b.integers("line_gap pixel_gap"), b.integers("top left")
    patches, totals = b.scratch("patches", WIDE), b.scratch("totals", WIDE)
    pitch, patch_pitch, total_pitch = b.integers("pitch patch_pitch total_pitch")
    zeros, dump = b.pointer("zeros", DTYPE).address, b.scratch("dump", DTYPE).address
    addresses, added = b.stack(I64, PRODUCTS), b.stack(I64, PRODUCTS)
    transformed, ahead = b.variable(-1), b.variable(0)

    listed, mask, kept = b.pointer("rows", I64), b.pointer("mask", I8), b.scratch("kept", I64)
    contrast = Contrast(b, DTYPE, 1, inputs) if SIDE == 4 else None

    @contextmanager
    def outputs_of(square: Value) -> Iterator[tuple[Value, Value]]:
        """Each that exists: its bit, in rows of `PATCH`, and its place in the mask."""
        height, width = b.integers("out_height out_width")
        top, left = tops[square // across % down], lefts[square % across]
        start = square // (across * down) * height
        with b.loop(SIDE) as row, b.loop(SIDE) as column:
            y, at = top + row * gaps[0], left + column * gaps[1]
            with b.when((y < height) & (at < width)):
                yield b.constant(I64, 1) << row * PATCH + column, (start + y) * width + at

    def look_up(place: Value) -> tuple[Value, Value]:
        """A square, and the bits of its wanted outputs."""
        square, wanted = b.variable(place), b.variable(0)
        with b.when(listed.is_given):
            square.set(listed[place])
            with outputs_of(square.get()) as (bit, pixel):
                wanted.set(wanted | where(mask[pixel] != 0, bit, 0))
        return square.get(), where(listed.is_given, wanted.get(), -1)

    def measure(contrast: Contrast, square: Value, wanted: Value) -> None:
        existing, first = b.variable(0), b.constant(I64, 0)
        with outputs_of(square) as (bit, _):
            existing.set(existing | wanted & bit)
        in_fours = ((existing >> row * PATCH & 15) << row * SIDE for row in range(SIDE))
        contrast.start()
        contrast.add(first, load)
        with b.when(contrast.is_too_high(first, functools.reduce(operator.or_, in_fours))):
            with outputs_of(square) as (bit, pixel), b.when(wanted & bit != 0):
                contrast.mark(pixel)

    def locate(
        into: Pointer, square: Value, bits: Value, tensor: Pointer, side: int, otherwise: Value
    ) -> None:
        """The addresses in the input or the output of a square's pixels that have a bit."""
        name = "x" if side == PATCH else "out"
        sample, line, pixel, height, width = (
            b.integer(f"{name}_{each}") for each in ("sample", "line", "pixel", "height", "width")
        )
        top, left = tops[square // across % down], lefts[square % across]
        top, left = (top - befores[0], left - befores[1]) if side == PATCH else (top, left)
        start = tensor + square // (across * down) * sample
        with b.loop(side) as row, b.loop(side) as column:
            y, at = top + row * gaps[0], left + column * gaps[1]
            is_inside = (y >= 0) & (y < height) & (at >= 0) & (at < width)
            is_inside = is_inside & (bits >> row * PATCH + column & 1 != 0)
            address = (start + (y * line + at * pixel)).address
            into[row * side + column] = where(is_inside, address, otherwise)

    def load(channel: Value, pixel: int) -> Value:
        return Pointer.at(addresses[pixel], DTYPE).load(channel, lanes)

    def fetch() -> None:
        Pointer.at(ahead, I8).prefetch()
        ahead.set(ahead + pace)
        Pointer.at(ahead, I8).prefetch()
        ahead.set(ahead + pace)

    def transform(first: Value, count: Value) -> None:
        with b.loop(count) as square:
            number, wanted = look_up(first + square)
            kept[square * 2], kept[square * 2 + 1] = number, wanted
            wide = wanted | wanted << 1 | wanted << 2
            locate(addresses, number, wide | wide << PATCH | wide << 2 * PATCH, x, PATCH, zeros)
            for channel, _ in b.cover(inputs, [lanes]):
                place = patches + (square * pitch + channel)
                patch = functools.partial(load, channel)
                for n, value in transforms.along_both_axes(transforms.inputs, PATCH, patch):
                    place.store(n * patch_pitch, value)
            if contrast is not None:
                with b.when(contrast.is_measured):
                    measure(contrast, number, wanted)

    def multiply(panel: Value, count: Value) -> None:
        with b.loop(PRODUCTS) as product:
            own = weights + (panel * PRODUCTS + product) * inputs * WIDTH
            ahead.set((own + inputs * WIDTH).address)
            with b.span(0, count, TILE.rows) as top:
                start = patches + product * patch_pitch
                rows = [minimum(top + r, count - 1) * pitch for r in range(TILE.rows)]
                sums = Accumulators(b, DTYPE, *TILE)
                sums.add_products([(start + row).opaque() for row in rows], inputs, own, fetch)
                for r in range(TILE.rows):
                    sums.store_row(r, totals + (product * total_pitch + (top + r) * WIDTH))

    def finish(panel: Value, count: Value) -> None:
        start = minimum(panel * WIDTH, outputs - WIDTH)
        biases = weights + panels * PRODUCTS * inputs * WIDTH
        with b.loop(count) as square:
            number, wanted = kept[square * 2], kept[square * 2 + 1]
            locate(addresses, number, wanted, out, SIDE, dump)
            if RESIDUAL:
                locate(added, number, wanted, residual, SIDE, zeros)
            with b.span(0, WIDTH, lanes) as at:
                own, bias = totals + (square * WIDTH + at), biases.load(start + at, lanes)
                results = transforms.along_both_axes(
                    transforms.outputs, PATCH, lambda n: own.load(n * total_pitch, lanes)
                )
                for n, value in results:
                    total = value + bias
                    if RESIDUAL:
                        total = total + Pointer.at(added[n], DTYPE).load(start + at, lanes)
                    Pointer.at(addresses[n], DTYPE).store(start + at, activate(total, ACTIVATION))

    with b.tasks() as task:
        first, slab = task // slabs * block_squares, task % slabs
        count = minimum(squares - first, block_squares)
        with b.when(transformed != first):
            transformed.set(first)
            transform(first, count)
        with b.span(slab * panels // slabs, (slab + 1) * panels // slabs) as panel:
            multiply(panel, count)
            finish(panel, count)
