"""`conv` and `conv_transpose` of a `SparseTensor`."""

from torch import Tensor
from torch.compiler import is_compiling

from skimconv.core import private
from skimconv.core.checks import check_alike, check_memory, check_strided
from skimconv.operands.pruned import PrunedWeight
from skimconv.operands.sparse import (
    SparseTensor,
    at_sites,
    check_is_sparse,
    check_rows,
    check_same_grid,
)
from skimconv.ops.arguments import Ints, Padding, padding_pairs, per_axis
from skimconv.ops.conv.rules import (
    Settings,
    checked_shapes,
    conv_settings,
    remembered_shapes,
    transpose_settings,
)
from skimconv.ops.library import autocast
from skimconv.ops.sparse.direct import Runner, Window
from skimconv.ops.sparse.running import with_runner
from skimconv.select import is_transformed


@with_runner
def conv(
    runner: Runner,
    /,
    x: SparseTensor,
    weight: Tensor | PrunedWeight,
    bias: Tensor | None,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: int,
    padding_mode: str,
    sites: SparseTensor | None,
    **dense_only: Tensor | None,
) -> SparseTensor:
    shapes = _shapes(x, weight, sites, dense_only)
    if padding_mode != "zeros":
        raise ValueError(f'padding_mode is {padding_mode!r}, but a SparseTensor takes only "zeros"')
    settings = conv_settings(*shapes, stride, padding, dilation, groups, padding_mode)
    return _apply(runner, x, weight, bias, sites, settings)


@with_runner
def conv_transpose(
    runner: Runner,
    /,
    x: SparseTensor,
    weight: Tensor | PrunedWeight,
    bias: Tensor | None,
    stride: Ints,
    padding: Padding,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
    sites: SparseTensor | None,
    **dense_only: Tensor | None,
) -> SparseTensor:
    shapes = _shapes(x, weight, sites, dense_only)
    if sites is not None and not any(per_axis("output_padding", output_padding, x.rank, 0)):
        padding, output_padding = _ends_for(sites, x, shapes[1][2:], stride, padding, dilation)
    settings = transpose_settings(*shapes, stride, padding, output_padding, dilation, groups)
    return _apply(runner, x, weight, bias, sites, settings)


def _shapes(
    x: SparseTensor,
    weight: Tensor | PrunedWeight,
    sites: SparseTensor | None,
    dense_only: dict[str, Tensor | None],
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    check_rows(x)
    for name, value in dense_only.items():
        if value is not None:
            raise ValueError(f"{name}= is for dense input, but x is a SparseTensor: use sites=")
    if not isinstance(weight, PrunedWeight):
        check_strided("weight", weight)
    if weight.ndim != 2 + x.rank:
        raise ValueError(
            f"weight has shape {list(weight.shape)}, but must have two channel axes and the "
            f"{x.rank} spatial axes of x, whose grid is {list(x.spatial_shape)}; voxelize makes an "
            "axis of every column of its points, so give it the others as features="
        )
    if sites is not None:
        check_is_sparse("sites", sites)
        if sites.rank != x.rank:
            raise ValueError(f"sites has {sites.rank} spatial axes, but must have x's {x.rank}")
    return x.dense_shape, tuple(weight.shape)


def _ends_for(
    sites: SparseTensor,
    x: SparseTensor,
    kernel: tuple[int, ...],
    stride: Ints,
    padding: Padding,
    dilation: Ints,
) -> tuple[Padding, Ints]:
    """The `padding` and `output_padding` that give the grid of `sites`, if any do."""
    steps, gaps = per_axis("stride", stride, x.rank, 1), per_axis("dilation", dilation, x.rank, 1)
    windows = [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]
    # "same" undoes a convolution of that grid with "same", whatever its size.
    sizes = [
        min(a, b * s) for a, b, s in zip(sites.spatial_shape, x.spatial_shape, steps, strict=True)
    ]
    pairs, extras = padding_pairs(padding, sizes, windows, steps), []
    for axis, (size, wanted) in enumerate(zip(x.spatial_shape, sites.spatial_shape, strict=True)):
        least = (size - 1) * steps[axis] + windows[axis] - sum(pairs[axis])
        most = least + max(steps[axis], gaps[axis]) - 1
        if not least <= wanted <= most:
            raise ValueError(
                f"sites has grid {list(sites.spatial_shape)}, but on spatial axis {axis} the "
                f"output's size must be from {least} to {most}"
            )
        extras.append(wanted - least)
    return pairs, extras


def _apply(
    runner: Runner,
    x: SparseTensor,
    weight: Tensor | PrunedWeight,
    bias: Tensor | None,
    sites: SparseTensor | None,
    settings: Settings,
) -> SparseTensor:
    if bias is not None:
        check_strided("bias", bias)
    features, values = x.features, weight.values if isinstance(weight, PrunedWeight) else weight
    features, values = runner.readable(features), runner.readable(values)
    bias = None if bias is None else runner.readable(bias)
    if not (is_compiling() or is_transformed() or private.is_faking()):
        check_memory(x=features, weight=values, bias=bias)
    if private.is_autocasting():
        features, values = autocast(features), autocast(values)
        bias = None if bias is None else autocast(bias)
    check_alike(features, weight=values, bias=bias)
    given = x.dense_shape, weight.shape, None if bias is None else bias.shape, None
    shapes = (checked_shapes if is_compiling() else remembered_shapes)(*given, settings)
    if sites is not None:
        check_same_grid("sites", sites, (x.batch_size, *settings[0]), x.device)
    window = Window(x.sites, None if sites is None else sites.sites, shapes.geometry)
    operand = weight.with_values(values) if isinstance(weight, PrunedWeight) else values
    target, y = runner.conv(window, shapes, features, operand, bias)
    return at_sites(y, target)
