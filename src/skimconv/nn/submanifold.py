"""Convolution layers that keep the sites of their input."""

import torch
from torch.types import Device

from skimconv.nn.arguments import one_input
from skimconv.nn.conv import _Convolution
from skimconv.operands.sparse import SparseTensor, check_is_sparse
from skimconv.ops.arguments import Ints, Padding, padding_pairs
from skimconv.ops.conv import conv


class SubmanifoldConv(_Convolution):
    """`skimconv.conv` with `sites=x` as a layer, with the arguments of `torch.nn.Conv2d`.

    The number of spatial axes comes from a tuple `kernel_size`, or else from `ndim`. `stride` and
    `padding` must keep the grid; `padding` is `"same"` unless it is given.
    """

    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = "same",
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        ndim: int | None = None,
    ) -> None:
        settings = kernel_size, stride, padding, dilation, groups, bias, padding_mode
        super().__init__(in_channels, out_channels, *settings, device, dtype, ndim=ndim)
        ones = (1,) * self.ndim
        if self.stride != ones:
            raise ValueError(
                f"stride is {stride!r}, but must be 1 to keep the sites: skimconv.nn.Conv takes a "
                "stride, also on a SparseTensor"
            )
        spans = [(k - 1) * gap + 1 for k, gap in zip(self.kernel_size, self.dilation, strict=True)]
        if [sum(pair) + 1 for pair in padding_pairs(padding, ones, spans, ones)] != spans:
            raise ValueError(f'padding is {padding!r}, but must keep the grid, as "same" does')
        if padding_mode != "zeros":
            raise ValueError(f'padding_mode is {padding_mode!r}, but must be "zeros"')

    def forward(
        self,
        input: SparseTensor | None = None,  # noqa: A002
        *,
        x: SparseTensor | None = None,
    ) -> SparseTensor:
        x = one_input(input, x)
        check_is_sparse("x", x)
        weight = self._operand()
        return conv(x, weight, self.bias, 1, self.padding, self.dilation, self.groups, sites=x)


class SubmanifoldConv1d(SubmanifoldConv):
    _fixed_ndim = 1


class SubmanifoldConv2d(SubmanifoldConv):
    _fixed_ndim = 2


class SubmanifoldConv3d(SubmanifoldConv):
    _fixed_ndim = 3


class SubmanifoldConv4d(SubmanifoldConv):
    _fixed_ndim = 4
