"""From a convolution's shapes and arguments, as users write them, to the operators' settings."""

from collections.abc import Sequence

from skimconv.ops.arguments import (
    Ints,
    Padding,
    check_rank,
    integer,
    padding_pairs,
    per_axis,
    remembered,
)
from skimconv.ops.conv_rules import Settings


@remembered
def conv_settings(
    x: Sequence[int],
    weight: Sequence[int],
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: int,
    padding_mode: str,
) -> Settings:
    rank = _rank(x, weight)
    steps = per_axis("stride", stride, rank, 1)
    gaps = per_axis("dilation", dilation, rank, 1)
    sizes, windows = x[-rank:], _windows(weight, gaps)
    pairs = padding_pairs(padding, sizes, windows, steps)
    output = []
    for axis, (before, after) in enumerate(pairs):
        room = before + sizes[axis] + after - windows[axis]
        if room < 0:
            raise ValueError(
                f"on spatial axis {axis} the kernel spans {windows[axis]}, but x has size "
                f"{sizes[axis]} and padding ({before}, {after}): the kernel must fit"
            )
        output.append(room // steps[axis] + 1)
    if not isinstance(padding_mode, str):
        raise TypeError(f"padding_mode is {padding_mode!r}, but must be a string")
    starts, groups = [before for before, _ in pairs], integer("groups", groups, 1)
    return output, steps, starts, gaps, groups, False, padding_mode


@remembered
def transpose_settings(
    x: Sequence[int],
    weight: Sequence[int],
    stride: Ints,
    padding: Padding,
    output_padding: Ints,
    dilation: Ints,
    groups: int,
) -> Settings:
    rank = _rank(x, weight)
    steps = per_axis("stride", stride, rank, 1)
    gaps = per_axis("dilation", dilation, rank, 1)
    extra = per_axis("output_padding", output_padding, rank, 0)
    sizes, windows = x[-rank:], _windows(weight, gaps)
    upsampled = [size * step for size, step in zip(sizes, steps, strict=True)]
    pairs = padding_pairs(padding, upsampled, windows, steps)
    output = []
    for axis, (before, after) in enumerate(pairs):
        if extra[axis] >= max(steps[axis], gaps[axis]):
            raise ValueError(
                f"output_padding is {extra[axis]} on spatial axis {axis}, but must be smaller than "
                f"the stride, {steps[axis]}, or the dilation, {gaps[axis]}"
            )
        reached = (sizes[axis] - 1) * steps[axis] + windows[axis]
        size = (upsampled[axis] if padding == "same" else reached - before - after) + extra[axis]
        if size < 1:
            raise ValueError(
                f"on spatial axis {axis} x has size {sizes[axis]} and reaches {reached} outputs, "
                f"but padding ({before}, {after}) must leave at least one"
            )
        output.append(size)
    starts, groups = [before for before, _ in pairs], integer("groups", groups, 1)
    return output, steps, starts, gaps, groups, True, "zeros"


def _rank(x: Sequence[int], weight: Sequence[int]) -> int:
    rank = len(weight) - 2
    if len(x) - rank not in (1, 2) or rank < 1:
        raise ValueError(
            f"x has shape {list(x)} and weight {list(weight)}, but they must be "
            "[N, C, *spatial] (N is optional) and two channel axes followed by as many kernel axes"
        )
    check_rank("weight", rank)
    return rank


def _windows(weight: Sequence[int], dilation: list[int]) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(weight[2:], dilation, strict=True)]
