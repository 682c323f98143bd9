"""One convolution on the active blocks."""

from collections.abc import Callable

import torch
from torch import Tensor

from skimconv.compat.sbnet.arguments import (
    Indices,
    Pair,
    Vector,
    check_fields,
    check_range,
    from_hwio,
    from_nhwc,
    listed_in,
    plane_of,
    spatial,
    to_nhwc,
    triples,
)
from skimconv.compat.sbnet.copies import sparse_gather, sparse_scatter, sparse_scatter_var
from skimconv.compat.sbnet.masks import upsample_indices
from skimconv.compat.sbnet.sizes import BlockParams, axes_of, block_padding, block_params_of
from skimconv.core.checks import check_alike, check_shape
from skimconv.ops.blocks import grid as blocks_grid
from skimconv.ops.conv import conv
from skimconv.ops.pool import max_pool


def _operands(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    source, weight = from_nhwc("x", x), from_hwio("w", w)
    if w.shape[2] != x.shape[3]:
        raise ValueError(f"w has {w.shape[2]} input channels, but x has {x.shape[3]}")
    if not torch.is_autocast_enabled(x.device.type):
        check_alike(x, w=w)
    return source, weight


def _on_blocks(
    layer: Callable[[Tensor, Tensor, Pair], Tensor],
    x: Tensor,
    w: Tensor,
    blk_indices: Tensor,
    strides: Vector,
    padding: str,
) -> Tensor:
    source, weight = _operands(x, w)
    axes, steps = axes_of(x.shape, w.shape, strides, padding), spatial("strides", strides)
    cells = triples("blk_indices", blk_indices, ["M", "bh", "bw"]).to(x.device)
    params = block_params_of(axes, cells.shape[1:3])
    pads = zip(axes, block_padding(axes, params), strict=True)
    check_range("blk_indices", cells, [len(x), *(axis.input + sum(pair) for axis, pair in pads)])
    corners = cells[:, 0, 0]
    if not torch.equal(cells, upsample_indices(corners, [1, *params.bsize, 1], [1] * 4).long()):
        raise ValueError("blk_indices has a block whose cells are not adjacent rows and columns")
    stack = blocks_grid.gather(
        source, corners + cells.new_tensor([0, *params.boffset]), params.bsize
    )
    stack = layer(stack, weight, steps)
    zeros = stack.new_zeros(len(x), axes[0].output, axes[1].output, w.shape[3])
    places = corners // cells.new_tensor([1, *steps])
    return to_nhwc(blocks_grid.scatter(stack, places, from_nhwc("y", zeros), True, inplace=False))


def sparse_conv2d(
    x: Tensor, w: Tensor, blk_indices: Tensor, strides: Vector, padding: str
) -> Tensor:
    """The convolution on the blocks from `convert_mask_to_block_indices`, and 0 elsewhere."""

    def convolve(stack: Tensor, weight: Tensor, steps: Pair) -> Tensor:
        return conv(stack, weight, stride=steps)

    return _on_blocks(convolve, x, w, blk_indices, strides, padding)


def sparse_conv2d_matmul(
    x: Tensor, w: Tensor, blk_indices: Tensor, strides: Vector, padding: str
) -> Tensor:
    """`sparse_conv2d` as one matrix product, for blocks of the kernel's size."""

    def multiply(stack: Tensor, weight: Tensor, _: Pair) -> Tensor:
        if stack.shape[2:] != weight.shape[2:]:
            raise ValueError(
                f"blk_indices has blocks of {list(stack.shape[2:])}, but they must have the "
                f"kernel's size, {list(weight.shape[2:])}"
            )
        return (to_nhwc(stack).flatten(1) @ w.flatten(0, 2))[:, :, None, None]

    return _on_blocks(multiply, x, w, blk_indices, strides, padding)


def mask_conv2d(x: Tensor, w: Tensor, mask: Tensor, strides: Vector, padding: str) -> Tensor:
    """The dense convolution, times the maximum of `mask` in each of its windows."""
    (source, weight), values = _operands(x, w), plane_of(mask)
    check_shape("mask", values, x.shape[:3])
    axes, steps = axes_of(x.shape, w.shape, strides, padding), spatial("strides", strides)
    pairs = [(axis.before, max(axis.after, 0)) for axis in axes]
    y = conv(source, weight, stride=steps, padding=pairs)
    return to_nhwc(y * max_pool(values[:, None].to(y.dtype), tuple(w.shape[:2]), steps, pairs))


def sparse_conv2d_custom(
    x: Tensor,
    w: Tensor,
    indices: Indices,
    block_params: BlockParams,
    strides: Vector,
    use_var: bool = False,
    transpose: bool = False,
    atomic: bool = False,
) -> Tensor:
    """The convolution on the active tiles, and `x` elsewhere. `use_var` overwrites `x`.

    `transpose` and `atomic` have no effect.
    """
    _, weight = _operands(x, w)
    if spatial("strides", strides) != (1, 1):
        raise ValueError(f"strides is {strides}, but must be 1, since the result takes x's place")
    if w.shape[3] != x.shape[3]:
        raise ValueError(f"w has {w.shape[3]} output channels, but must keep x's {x.shape[3]}")
    check_fields("block_params", block_params, BlockParams._fields)
    listed, tile = listed_in(indices), block_params.bsize_out
    grid = block_params.bsize, block_params.bstrides, block_params.boffset
    stack = conv(sparse_gather(x, *listed, *grid, transpose=True), weight)
    scatter = sparse_scatter_var if use_var else sparse_scatter
    return scatter(stack, *listed, x, tile, tile, (0, 0), add=False, transpose=True)
