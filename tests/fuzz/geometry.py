"""Valid windows and convolutions, small enough for the reference."""

import math
from typing import NamedTuple

from skimconv.geometry import PADDING_MODES
from support.cases import case
from support.reference import padding_pairs


class Window(NamedTuple):
    """One axis of a kernel."""

    kernel: int
    stride: int = 1
    dilation: int = 1

    @property
    def span(self):
        return (self.kernel - 1) * self.dilation + 1


def windows(random, rank, taps=27):
    """With at most that many taps, and at most 12 phases of the stride."""
    found, room = [], taps if random.random() < 0.3 else 9
    for _ in range(rank):
        most_taps = room // math.prod(each.kernel for each in found)
        most_phases = (12 if room == taps else 4) // math.prod(each.stride for each in found)
        kernel = random.choice([n for n in (1, 2, 3, 3, 3, 4, 5, 7, 13) if n <= most_taps])
        stride = random.choice([n for n in (1, 1, 1, 1, 2, 2, 3, 5) if n <= most_phases])
        found.append(Window(kernel, stride, random.choice([1, 1, 1, 1, 2, 3 if rank < 4 else 1])))
    random.shuffle(found)
    return found


def windows_of_round(draw, rank):
    """For kernels that are compiled for their last two axes: those stay for a round."""
    if draw.round.random() < 0.5:
        plane = windows(draw.round, 2, 35)
    else:
        plane = [Window(draw.round.choice([1, 3, 3, 5]), draw.round.choice([1, 1, 2]))] * 2
    spare = 36 // math.prod(each.kernel for each in plane)
    return [*windows(draw, max(rank - 2, 0), spare), *plane][-rank:]


def padding(draw, axes):
    """In any form."""
    form = draw.weighted({"same": 2, "valid": 1, "full": 1, "one": 2, "each": 2, "pairs": 3})
    if form == "one":
        return draw.randint(0, 1 if len(axes) > 3 else 2)
    most = [each.span + 1 if len(axes) < 3 else each.span // 2 + 1 for each in axes]
    if form == "each":
        return [draw.randint(0, each) for each in most]
    if form == "pairs":
        return [(draw.randint(0, each), draw.randint(0, each)) for each in most]
    return form


def fitted(sizes, axes, padded, mode="zeros"):
    """`sizes`, grown until the kernel fits and there is enough to pad from."""
    spans, strides = [each.span for each in axes], [each.stride for each in axes]
    grown = []
    pairs = padding_pairs("full" if padded == "same" else padded, sizes, spans, strides)
    for size, span, pair in zip(sizes, spans, pairs, strict=True):
        taken = {"reflect": max(pair) + 1, "circular": max(pair)}.get(mode, 1)
        grown.append(max(size, span - sum(pair), taken))
    return tuple(grown)


def _fitted_transposed(sizes, axes, padded):
    """`sizes`, grown until the padding leaves an output."""
    if padded == "same":
        return sizes
    spans, strides = [each.span for each in axes], [each.stride for each in axes]
    pairs = padding_pairs(padded, sizes, spans, strides)
    return tuple(
        max(size, (sum(pair) - each.span) // each.stride + 2)
        for size, each, pair in zip(sizes, axes, pairs, strict=True)
    )


def convolution(draw, axes, inputs, outputs, groups=1, *, cells=None, modes=PADDING_MODES):
    """A `Case` of about `cells` positions. One in twenty has enough work for several tasks."""
    kernel, stride, dilation = zip(*axes, strict=True)
    batch, transposed = draw.weighted({0: 0.1, 1: 6, 2: 3, 3: 1}), draw.chance(0.3)
    if cells is None:
        work = 1_500_000 if draw.chance(0.05) else 30_000
        each = math.prod(kernel) * groups * (inputs * outputs + 4 * (inputs + outputs))
        cells = min(work // (each * max(batch, 1)), work // 400) + 2
    options = {"stride": stride, "dilation": dilation, "padding": padding(draw, axes)}
    sizes = draw.sizes(len(axes), cells)
    if transposed:
        sizes = _fitted_transposed(sizes, axes, options["padding"])
        options["output_padding"] = [draw.randrange(max(each[1:])) for each in axes]
    else:
        options["padding_mode"] = draw.choice(modes) if draw.chance(0.25) else "zeros"
        sizes = fitted(sizes, axes, options["padding"], options["padding_mode"])
    shape = {"groups": groups, "batch": batch, "transposed": transposed}
    problem = case(sizes, kernel, inputs, outputs, **shape, **options)
    draw.note(problem=problem)
    return problem
