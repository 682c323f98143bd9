"""A small 2-D depthwise convolution of a model, alone or between two 1 x 1 convolutions.

    task: a band of output lines of one sample, by a part of the channels
      line: expand the input lines that it newly meets, into a ring in scratch
        tile of pixels, vector of channels, kernel row: the taps along the line, unrolled
        project the line from scratch

So the wide maps in between never leave L2. Channels are adjacent, and at least a vector of them. A
last tile or vector is moved back to overlap the one before.

A group may also be a few channels, a power of two. In turn t, each lane then takes the input whose
number differs from its own in the bits of t. Weights are [kernel row][turn][tap][channel], and then
the biases.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from skimconv.backends.llvm.activation import activate
from skimconv.backends.llvm.matrix.product import Product, Shape
from skimconv.backends.llvm.region.tiles import Wanted
from skimconv.backends.llvm.tiles import Accumulators
from skimconv.core.activation import Activation
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import kernel
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I32, I64, Type
from skimconv.jit.values import Value, maximum, minimum, where


class Window(NamedTuple):
    """Along a line, for a tile of `pixels` outputs."""

    pixels: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    group: int  # channels
    activation: Activation


class _Lines(NamedTuple):
    start: Pointer
    line: Value
    pixel: Value

    @classmethod
    def given(cls, b: Builder, name: str, start: Pointer) -> "_Lines":
        return cls(start, b.integer(f"{name}_line"), b.integer(f"{name}_pixel"))

    def at(self, line: Value) -> Pointer:
        return self.start + line * self.line


def _multiply_line(
    b: Builder,
    product: Product,
    SHAPE: Shape,
    width: Value,
    source: tuple[Pointer, Value],
    target: tuple[Pointer, Value],
    residual: Pointer | None = None,
) -> None:
    """The source and the target each come with the stride of their pixels."""

    def multiply(sums: Accumulators, weights: Pointer) -> None:
        sums.add_products(
            [(source[0] + p * source[1]).opaque() for p in pixels], product.depth, weights
        )

    with b.span(0, width, SHAPE.tile.rows) as left, b.loop(product.panels) as panel:
        pixels = [minimum(left + r, width - 1) for r in range(SHAPE.tile.rows)]
        targets = [target[0] + p * target[1] for p in pixels]
        added = [residual + p * target[1] for p in pixels if residual and SHAPE.has_residual]
        product.tile(panel, multiply, targets, added, fetches=residual is not None)


def _depthwise_line(
    b: Builder,
    WINDOW: Window,
    rows: tuple[Pointer, Value, Value],
    source: _Lines,
    target: tuple[Pointer, Value],
    channels: tuple[Value, Value],
    has_tile: Callable[[Value], Value],
) -> None:
    """`rows` are the address of the line under each kernel row, and the range of those inside."""
    P, KERNEL, STRIDE, DILATION, BEFORE, AFTER, GROUP, ACTIVATION = WINDOW
    element, (lines, *inside) = source.start.element, rows
    lanes, weights = b.lanes(element), b.pointer("weights", element.widened)
    width, out_width, count, height = b.integers("width out_width channels kernel_height")
    zeros = b.pointer("zeros", element).address
    SPAN = (P - 1) * STRIDE + (KERNEL - 1) * DILATION + 1
    with (
        b.span(0, out_width, P) as start,
        b.when(has_tile(start // P)),
        b.span(*channels, lanes) as first,
    ):
        left, channel = minimum(start, out_width - P), minimum(first, channels[1] - lanes)
        origin, own = left * STRIDE - BEFORE, weights + channel
        sums = [b.variable(own.load(height * KERNEL * GROUP * count, lanes)) for _ in range(P)]
        with b.span(*inside) as row, b.loop(GROUP) as turn:
            first_tap = (row * GROUP + turn) * KERNEL
            taps = [own.load((first_tap + tap) * count, lanes) for tap in range(KERNEL)]
            place, done = Pointer.at(lines[row], element) + (origin * source.pixel + channel), 0
            for at in sorted({p * STRIDE + t * DILATION for p in range(P) for t in range(KERNEL)}):
                place, done = (place + source.pixel * (at - done)).opaque(), at
                address = place.address
                if at < BEFORE:
                    address = where(origin + at >= 0, address, zeros)
                if at >= SPAN - AFTER:
                    address = where(origin + at < width, address, zeros)
                value = Pointer.at(address, element).load(0, lanes)
                if GROUP > 1:
                    value = value.permuted(b.constant(I32, range(lanes)) ^ turn.to(I32))
                for tap, weight in enumerate(taps):
                    pixel, rest = divmod(at - tap * DILATION, STRIDE)
                    if not rest and 0 <= pixel < P:
                        sums[pixel].add_product(value, weight)
        place = target[0] + (left * target[1] + channel)
        for total in sums:
            place.store(0, activate(total.get(), ACTIVATION))
            place = (place + target[1]).opaque()


@kernel
def separable(
    b: Builder, DTYPE: Type, EXPAND: Shape | None, WINDOW: Window, PROJECT: Shape | None
) -> None:
    """A `residual` has the strides of `out`. With either 1 x 1 convolution, `parts` is 1 and
    all tiles are wanted."""
    x, out, residual = (b.pointer(name, DTYPE) for name in ("x", "out", "residual"))
    height, width, out_height, out_width = b.integers("height width out_height out_width")
    kernel_height, stride, dilation, top = b.integers("kernel_height stride dilation top")
    x_sample, out_sample, channels, bands, parts = b.integers(
        "x_sample out_sample channels bands parts"
    )
    ring = _Lines.given(b, "ring", b.scratch("ring", DTYPE.widened))
    middle, lines = (b.scratch("middle", DTYPE.widened), ring.pixel), b.scratch("lines", I64)
    lanes, window = b.lanes(DTYPE), (kernel_height - 1) * dilation + 1
    wanted = Wanted(b)
    with b.tasks() as task:
        part, band, sample = task % parts, task // parts % bands, task // (parts * bands)
        source = _Lines.given(b, "x", x + sample * x_sample)
        target = _Lines.given(b, "out", out + sample * out_sample)
        vectors, expanded = channels // lanes, b.variable(0)
        stop = where(part + 1 == parts, channels, (part + 1) * vectors // parts * lanes)
        own = part * vectors // parts * lanes, stop
        with (
            b.span(band * out_height // bands, (band + 1) * out_height // bands) as y,
            b.when(wanted.has_line(sample * out_height + y)),
        ):
            origin, first, last = y * stride - top, b.variable(kernel_height), b.variable(-1)
            if EXPAND is not None:
                expanding = Product(b, "expand", DTYPE, EXPAND)
                needed = minimum(origin + window, height)
                with b.span(maximum(expanded, origin), needed) as line:
                    into = ring.at(line % window), ring.pixel
                    _multiply_line(
                        b, expanding, EXPAND, width, (source.at(line), source.pixel), into
                    )
                expanded.set(maximum(needed, 0))
            with b.loop(kernel_height) as row:
                line = origin + row * dilation
                with b.when((line >= 0) & (line < height)):
                    lines[row] = (ring.at(line % window) if EXPAND else source.at(line)).address
                    first.set(minimum(first, row))
                    last.set(row)
            result, rows = (target.at(y), target.pixel), (lines, first.get(), last + 1)
            has_tile = functools.partial(wanted.has_tile, sample * out_height + y)
            _depthwise_line(
                b,
                WINDOW,
                rows,
                ring if EXPAND else source,
                middle if PROJECT else result,
                own,
                has_tile,
            )
            if PROJECT is not None:
                added = residual + (sample * out_sample + y * target.line)
                projecting = Product(b, "project", DTYPE, PROJECT)
                _multiply_line(b, projecting, PROJECT, out_width, middle, result, added)
