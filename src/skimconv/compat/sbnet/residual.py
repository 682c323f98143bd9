"""The pre-activation bottleneck, on the whole map and on active blocks."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from skimconv.compat.sbnet.arguments import (
    Indices,
    Pair,
    Vector,
    check_fields,
    from_hwio,
    from_nhwc,
    listed_corners,
    listed_in,
    spatial,
    to_nhwc,
    vector,
)
from skimconv.compat.sbnet.sizes import BlockParams, chained_axes
from skimconv.ops.arguments import Padding
from skimconv.ops.blocks import grid as blocks_grid
from skimconv.ops.blocks.grid import Grid
from skimconv.ops.conv import conv

_EPSILON, _MOMENTUM = 1e-3, 1e-3  # TensorFlow's defaults for batch norm


class _Layer(nn.Module):
    """Batch norm and ReLU, then a convolution."""

    def __init__(self, ksize: Sequence[int], stride: Pair, activates: bool) -> None:
        super().__init__()
        height, width, inputs, outputs = ksize
        self.stride = stride
        self.bn = nn.BatchNorm2d(inputs, _EPSILON, _MOMENTUM) if activates else None
        std, seeded = math.sqrt(2 / (height * width * outputs)), torch.Generator().manual_seed(0)
        start = nn.init.trunc_normal_(torch.empty(*ksize), 0, std, -2 * std, 2 * std, seeded)
        self.w = nn.Parameter(start)

    def forward(self, x: Tensor, padding: Padding, inside: Tensor | None = None) -> Tensor:
        if self.bn is not None:
            # PyTorch refuses to train on one cell, which two copies have the statistics of.
            is_lone = self.training and x.numel() == x.shape[1]
            x = self.bn(torch.cat([x, x]))[:1].relu() if is_lone else self.bn(x).relu_()
        if inside is not None:
            x = torch.where(inside, x, 0)
        return conv(x, from_hwio("w", self.w), stride=self.stride, padding=padding)


class _Bottleneck(nn.Module):
    def __init__(
        self,
        ksize_list: Sequence[Vector],
        strides: Vector,
        is_training: bool = True,
        data_format: str = "NHWC",
        w_project: Tensor | None = None,
        no_activation: bool = False,
    ) -> None:
        super().__init__()
        self.ksize_list = sizes = [vector("ksize_list", ksize, 4, 1) for ksize in ksize_list]
        if len(sizes) != 3 or (sizes[0][3], sizes[1][3]) != (sizes[1][2], sizes[2][2]):
            raise ValueError(
                f"ksize_list is {sizes}, but must be three kernels that each take the channels "
                "of the one before"
            )
        if data_format not in ("NHWC", "NCHW"):
            raise ValueError(f'data_format is {data_format!r}, but must be "NHWC" or "NCHW"')
        self.stride, self.data_format = spatial("strides", strides), data_format
        _check_shortcut(w_project, sizes[0][2], sizes[2][3], self.stride)
        if w_project is not None and not isinstance(w_project, nn.Parameter):
            w_project = nn.Parameter(w_project.detach().clone())
        self.w_project = w_project
        self.sub1 = _Layer(sizes[0], self.stride, not no_activation)
        self.sub2 = _Layer(sizes[1], (1, 1), True)
        self.sub3 = _Layer(sizes[2], (1, 1), True)
        self.train(is_training)

    def _layers(self) -> tuple[_Layer, ...]:
        return self.sub1, self.sub2, self.sub3

    def _shortcut(self, x: Tensor) -> Tensor:
        if x.shape[1] != self.ksize_list[0][2]:
            raise ValueError(f"x has {x.shape[1]} channels, but must have {self.ksize_list[0][2]}")
        if self.w_project is None:
            return x
        return conv(x, from_hwio("w_project", self.w_project), stride=self.stride, padding="same")


def _check_shortcut(w_project: Tensor | None, inputs: int, outputs: int, stride: Pair) -> None:
    if w_project is None:
        if inputs != outputs or stride != (1, 1):
            raise ValueError(
                f"w_project is None, but a block from {inputs} to {outputs} channels with strides "
                f"{stride} needs it"
            )
    elif from_hwio("w_project", w_project).shape[:2] != (outputs, inputs):
        raise ValueError(
            f"w_project has shape {list(w_project.shape)}, but must be "
            f"[kh, kw, {inputs}, {outputs}]"
        )


class ResBlockBottleneck(_Bottleneck):
    """`x + F(x)`, where F is three times batch norm, ReLU and a SAME convolution.

    Args:
        ksize_list: Three shapes `[kh, kw, Cin, Cout]`.
        strides: Of the first convolution and the projection, `[1, sh, sw, 1]`.
        is_training: The mode to start in; `train()` and `eval()` change it.
        data_format: Of `x` and the result, `"NHWC"` or `"NCHW"`.
        w_project: The initial weight of a convolution that replaces the shortcut.
        no_activation: Leave out the first batch norm and ReLU.
    """

    def forward(self, x: Tensor) -> Tensor:
        is_last = self.data_format == "NHWC"
        y = from_nhwc("x", x if is_last else to_nhwc(x))
        shortcut = self._shortcut(y)
        for layer in self._layers():
            y = layer(y, "same")
        return to_nhwc(y + shortcut) if is_last else y + shortcut


class SparseResBlockBottleneck(_Bottleneck):
    """`ResBlockBottleneck` on the active tiles, and its shortcut elsewhere.

    It has the same arguments and `state_dict`, but `x` is NHWC whatever `data_format` says. In
    training, batch norm takes its statistics from every cell of the gathered blocks.
    """

    def forward(
        self, x: Tensor, indices: Indices, block_params: BlockParams, use_var: bool = False
    ) -> Tensor:
        """`use_var` adds to the shortcut in place, and records no gradient."""
        source = from_nhwc("x", x)
        shortcut = self._shortcut(source)
        check_fields("block_params", block_params, BlockParams._fields)
        tile = vector("bsize_out", block_params.bsize_out, 2, 1)
        tiles = listed_corners(*listed_in(indices), Grid(tile, tile, (0, 0)), source)
        inputs = list(self._inputs(x, tile))
        _, first = inputs[0]
        stack = blocks_grid.gather(source, first.corners(tiles), first.extent)
        for layer, (size, grid) in zip(self._layers(), inputs, strict=True):
            inside = None
            if layer.w.shape[:2] != (1, 1):  # the dense block pads here, after the activation
                ones = x.new_ones(()).expand(len(x), 1, *size)
                inside = blocks_grid.gather(ones, grid.corners(tiles), grid.extent).bool()
            stack = layer(stack, 0, inside)
        y = blocks_grid.scatter(stack, tiles, shortcut, add=True, inplace=bool(use_var))
        return x if y is source else to_nhwc(y)

    def _inputs(self, x: Tensor, tile: Sequence[int]) -> Iterator[tuple[list[int], Grid]]:
        """Each layer's whole input size, and the box in it for the tile at each output pixel."""
        size = list(x.shape[1:3])
        for number, layer in enumerate(self._layers()):
            rest = self.ksize_list[number:]
            axes = chained_axes([1, *size, 1], rest, [1, *layer.stride, 1], "SAME")
            sides = zip(axes, tile, strict=True)
            extent = [(side - 1) * axis.stride + axis.kernel for axis, side in sides]
            yield size, Grid(extent, layer.stride, [-axis.before for axis in axes])
            size = [axis.output for axis in axes]
