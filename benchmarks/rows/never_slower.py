"""V: layers on which skimconv has little to gain, and must not lose."""

from dataclasses import replace
from typing import Any

import torch

from benchmarks.case import LAST, Case, Layout, Target
from benchmarks.workloads.burst import Burst
from benchmarks.workloads.layer import Layer
from benchmarks.workloads.masked import MaskedForward
from benchmarks.workloads.masks import Blocks
from benchmarks.workloads.pruned import HugeKernel
from benchmarks.workloads.single_layers import (
    SingleConv,
    SingleHugeKernel,
    SingleLayer,
    SingleLinear,
)

PROMISE = Target(1 / 1.1, grace_seconds=100e-6)
FIRST, BOTH = (Layout.CONTIGUOUS,), tuple(Layout)

# Input shape, output channels, kernel, stride, groups, layouts. The layers are small because
# PyTorch's bfloat16 is very slow on a CPU without instructions for it.
DENSE = {
    "depthwise": [
        *[((1, each, 256, 256), each, 3, 1, each, BOTH) for each in (2, 3, 4, 8, 16)],
        ((1, 32, 112, 112), 32, 3, 1, 32, BOTH),
        ((1, 64, 112, 112), 64, 3, 2, 64, BOTH),
        ((1, 8, 256, 256), 8, 3, 2, 8, LAST),
        ((1, 12, 128, 128), 12, 5, 1, 12, BOTH),
        ((4, 24, 56, 56), 24, 5, 2, 24, LAST),
        ((1, 3, 128, 128), 3, 11, 1, 3, BOTH),
        ((2, 64, 28, 28), 64, 7, 1, 64, LAST),
    ],
    "depthwise multiplier": [
        ((1, 3, 128, 128), 24, 3, 1, 3, BOTH),
        ((1, 16, 64, 64), 32, 3, 1, 16, BOTH),
    ],
    "first layer": [
        ((1, 1, 256, 256), 1, 3, 1, 1, FIRST),
        ((1, 1, 128, 128), 16, 5, 1, 1, FIRST),
        ((1, 3, 224, 224), 32, 3, 2, 1, BOTH),
        ((1, 3, 160, 160), 64, 7, 2, 1, BOTH),
        ((1, 3, 224, 224), 96, 4, 4, 1, FIRST),
    ],
    "plain": [
        ((1, 64, 40, 40), 64, 3, 1, 1, BOTH),
        ((1, 32, 128, 128), 3, 3, 1, 1, LAST),
    ],
    "grouped": [
        ((1, 128, 28, 28), 128, 3, 1, 32, BOTH),
        ((1, 64, 56, 56), 64, 3, 2, 2, LAST),
        ((1, 240, 28, 28), 240, 1, 1, 3, FIRST),
    ],
    "pointwise": [
        ((1, 64, 56, 56), 256, 1, 1, 1, BOTH),
        ((1, 16, 112, 112), 8, 1, 1, 1, BOTH),
        ((1, 256, 28, 28), 512, 1, 2, 1, LAST),
    ],
    "1-D": [
        ((1, 1, 16000), 32, 11, 5, 1, FIRST),
        ((4, 64, 512), 64, 3, 1, 1, FIRST),
        ((1, 8, 16000), 8, 3, 1, 8, FIRST),
        ((2, 64, 1024), 64, 31, 1, 64, LAST),
    ],
    "3-D": [
        ((1, 1, 32, 32, 32), 16, 3, 1, 1, FIRST),
        ((1, 16, 16, 16, 16), 16, 3, 1, 1, BOTH),
        ((1, 8, 16, 32, 32), 8, 3, 1, 8, BOTH),
    ],
    "tiny map": [
        ((1, 256, 1, 1), 64, 1, 1, 1, FIRST),
        ((1, 256, 2, 2), 256, 3, 1, 1, LAST),
        ((1, 8, 8, 8), 8, 3, 1, 1, FIRST),
        ((1, 64, 4, 4), 64, 3, 1, 64, BOTH),
    ],
}

# PyTorch is so slow on these that handing them to it would pass, were it not for the peer's detour.
NARROW = [((1, each, 256, 256), each, 3, 1, each, FIRST) for each in (2, 3, 4)]

TRANSPOSED = [
    ((1, 64, 32, 32), 32, 2, 2, 1, BOTH),
    ((1, 32, 64, 64), 3, 4, 2, 1, FIRST),
    ((1, 64, 28, 28), 64, 3, 2, 1, LAST),
    ((1, 16, 64, 64), 16, 4, 2, 16, BOTH),
    ((1, 32, 8, 8, 8), 16, 2, 2, 1, FIRST),
]

# The same, then the percentages of zeros.
PRUNED = [
    ((1, 128, 28, 28), 128, 3, 1, 1, LAST, (30, 50, 70, 95)),
    ((4, 64, 28, 28), 64, 3, 1, 1, FIRST, (50, 80)),
    ((1, 512, 7, 7), 512, 3, 1, 1, LAST, (50, 90)),
    ((1, 64, 56, 56), 128, 3, 2, 1, FIRST, (60,)),
    ((1, 256, 14, 14), 1024, 1, 1, 1, BOTH, (50, 80)),
]

# The same, then the mask's active percentage and the side of its blocks.
MASKED = [
    ((1, 16, 128, 128), 16, 3, 1, 1, BOTH, 90, 1),
    ((1, 32, 64, 64), 32, 1, 1, 1, LAST, 100, 1),
    ((1, 3, 256, 256), 8, 3, 1, 1, FIRST, 50, 16),
    ((1, 16, 128, 128), 16, 3, 1, 16, LAST, 50, 1),
]

# Input and output features, batch, and the percentages of zeros.
LINEAR = [
    (2048, 1000, 1, (70, 80, 95)),
    (768, 3072, 1, (70, 90)),
    (768, 3072, 4, (70, 80, 95)),
    (1024, 1024, 32, (70, 90)),
]

HUGE = SingleHugeKernel(HugeKernel((300, 300), (3, 3), 0.01), layouts=FIRST)


def convolutions(
    kind: str,
    shape: tuple[int, ...],
    outputs: int,
    kernel: int,
    stride: int,
    groups: int,
    layouts: tuple[Layout, ...],
    **options: Any,
) -> dict[str, SingleLayer]:
    batch, inputs, size = shape[0], shape[1], shape[2:]
    if options.get("transposed"):
        grown = tuple(length * stride for length in size)
        layer = Layer(outputs, inputs, grown, kernel, stride, groups, batch)
    else:
        layer = Layer(inputs, outputs, size, kernel, stride, groups, batch)
    name = f"{kind} {shape} to {outputs}, kernel {kernel}, stride {stride}, groups {groups}"
    return {
        f"{name}, {layout.value}": SingleConv(layer, layouts=(layout,), **options)
        for layout in layouts
    }


def layers() -> dict[str, SingleLayer]:
    named: dict[str, SingleLayer] = {}
    for kind, lines in DENSE.items():
        for line in lines:
            named |= convolutions(kind, *line)
    for line in NARROW:
        named |= convolutions("depthwise, peer via channels-last,", *line, peer_detours=True)
    for line in TRANSPOSED:
        named |= convolutions("transposed", *line, transposed=True)
    for *line, percents in PRUNED:
        for percent in percents:
            named |= convolutions(f"pruned, {percent}% zeros,", *line, percent_zeros=percent)
    for *line, percent, side in MASKED:
        named |= convolutions(
            f"masked, {percent}% active,", *line, masks=Blocks(percent / 100, side)
        )
    for inputs, outputs, batch, percents in LINEAR:
        for percent in percents:
            name = f"linear, {percent}% zeros, {inputs} to {outputs}, batch {batch}"
            named[name] = SingleLinear(inputs, outputs, batch, percent, layouts=FIRST)
    return named


def cases(dtype: torch.dtype, *, optimized: bool) -> list[Case]:
    """A ReLU follows each optimized layer, since fusing it can change the algorithm."""
    named = {name: replace(layer, relu=optimized) for name, layer in layers().items()} | {
        "huge kernel, 300 x 300, 1% non-zero, without ReLU": HUGE,
        "huge kernel, 300 x 300, 1% non-zero, with ReLU": replace(HUGE, relu=True),
    }
    group = f"{'optimize' if optimized else 'eager'} {str(dtype).removeprefix('torch.')}"
    return [
        Case(
            "V1",
            f"{group}, {name}",
            replace(layer, dtype=dtype, optimized=optimized),
            must=PROMISE,
            group=group,
        )
        for name, layer in named.items()
    ]


V1 = [
    case
    for optimized in (False, True)
    for dtype in (torch.float32, torch.bfloat16)
    for case in cases(dtype, optimized=optimized)
]

# So little arithmetic that the time is all Python's.
V2 = [
    Case(
        "V2",
        f"100 calls, {inputs} to {outputs}, {side} x {side}, half active, {layout.value}",
        Burst(
            MaskedForward(Layer(inputs, outputs, (side, side)), Blocks(0.5, 1), peer_masks=True),
            calls=100,
            layouts=(layout,),
        ),
        must=Target(1 / 2.5),
    )
    for inputs, outputs, side, layout in [
        (8, 8, 8, Layout.CONTIGUOUS),
        (8, 8, 8, Layout.CHANNELS_LAST),
        (3, 16, 12, Layout.CONTIGUOUS),
        (16, 16, 6, Layout.CHANNELS_LAST),
    ]
]

CASES = (*V1, *V2)
