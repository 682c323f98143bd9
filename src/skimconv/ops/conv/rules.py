"""The rules that a convolution's operands must meet. Every operator checks them itself."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from skimconv.core.checks import check_mask_shape
from skimconv.geometry import PADDING_MODES, Axis, Geometry
from skimconv.ops.arguments import (
    Ints,
    Padding,
    check_rank,
    integer,
    padding_pairs,
    per_axis,
    remembered,
)

_Sizes: TypeAlias = tuple[int, ...]
# The operators' arguments after the tensors. `padding` is what lies before each axis.
Settings: TypeAlias = tuple[_Sizes, _Sizes, _Sizes, _Sizes, int, bool, str]
SETTINGS_SCHEMA = (
    "SymInt[] output_size, int[] stride, SymInt[] padding, int[] dilation, int groups, "
    "bool transposed, str padding_mode"
)


class Shapes(NamedTuple):
    """Of a convolution that is known to be valid."""

    geometry: Geometry
    in_channels: int
    out_channels: int
    output: tuple[int, ...]


def checked_shapes(
    x: Sequence[int],
    weight: Sequence[int],
    bias: Sequence[int] | None,
    mask: Sequence[int] | None,
    settings: Settings,
) -> Shapes:
    output, stride, padding, dilation, groups, transposed, padding_mode = settings
    rank, per_axis = len(weight) - 2, settings[:4]
    check_rank("weight", rank)
    if len(x) != len(weight) or any(len(values) != rank for values in per_axis):
        raise ValueError(
            f"weight has {rank} spatial axes, but x has shape {list(x)}, and output_size, stride, "
            f"padding and dilation are {per_axis}"
        )
    out_channels = _out_channels(x[1], weight, groups, transposed)
    if bias is not None and list(bias) != [out_channels]:
        raise ValueError(f"bias has shape {list(bias)}, but must have [{out_channels}]")
    if padding_mode not in (PADDING_MODES[:1] if transposed else PADDING_MODES):
        raise ValueError(
            f"padding_mode is {padding_mode!r}, but must be one of {', '.join(PADDING_MODES)}, "
            "and zeros in a transposed convolution"
        )
    axes = tuple(map(Axis, x[2:], output, weight[2:], stride, dilation, padding))
    for number, axis in enumerate(axes):
        _check_axis(number, axis, padding_mode)
    if mask is not None:
        check_mask_shape(mask, x[0], output)
    geometry = Geometry(axes, groups, transposed, padding_mode)
    return Shapes(geometry, x[1], out_channels, (x[0], out_channels, *output))


remembered_shapes = functools.lru_cache(maxsize=1024)(checked_shapes)


def _out_channels(channels: int, weight: Sequence[int], groups: int, transposed: bool) -> int:
    integer("groups", groups, 1)
    if channels % groups:
        raise ValueError(f"groups is {groups}, but must divide the {channels} channels of x")
    expected = weight[0] if transposed else weight[1] * groups
    if channels != expected:
        raise ValueError(
            f"x has {channels} channels, but a weight of shape {list(weight)} with "
            f"groups={groups} takes {expected}; channels come before the spatial axes, as in "
            "[N, C, *spatial], and are the columns of a SparseTensor's features"
        )
    if weight[0] % groups:
        raise ValueError(
            f"groups is {groups}, but must divide the {weight[0]} output channels of weight"
        )
    return weight[1] * groups if transposed else weight[0]


def _check_axis(number: int, axis: Axis, padding_mode: str) -> None:
    where = f"on spatial axis {number}"
    integer(f"the kernel size of weight {where}", axis.kernel, 1)
    integer(f"stride {where}", axis.stride, 1)
    integer(f"dilation {where}", axis.dilation, 1)
    integer(f"padding {where}", axis.before, 0)
    if axis.output < 1:
        raise ValueError(f"output_size is {axis.output} {where}, but must be positive")
    if padding_mode == "zeros":
        return
    widest = max(axis.before, axis.after)
    most = axis.input - 1 if padding_mode == "reflect" else axis.input
    if axis.input == 0 or (padding_mode != "replicate" and widest > most):
        raise ValueError(
            f"padding is {widest} {where}, but x has size {axis.input} there, from which "
            f"padding_mode={padding_mode!r} can take at most {max(most, 0)}"
        )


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
    return (*output,), (*steps,), (*starts,), (*gaps,), groups, False, padding_mode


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
    return (*output,), (*steps,), (*starts,), (*gaps,), groups, True, "zeros"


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
