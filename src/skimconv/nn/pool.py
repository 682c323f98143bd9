"""Pooling layers."""

from typing import ClassVar

from torch import Tensor, nn

from skimconv.nn.arguments import layer_rank, one_input, stored_padding
from skimconv.operands.sparse import Map, SparseTensor
from skimconv.ops.arguments import Ints, Padding, per_axis
from skimconv.ops.pool import avg_pool, max_pool
from skimconv.ops.pool.rules import check_flags, checked_divisor


class _Pool(nn.Module):
    """The windows of both kinds. As in PyTorch, they are kept as they were given."""

    _fixed_ndim: ClassVar[int | None] = None

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None,
        padding: Padding,
        dilation: Ints,
        ceil_mode: bool,
        ndim: int | None,
    ) -> None:
        super().__init__()
        self.ndim = layer_rank(type(self).__name__, self._fixed_ndim, ndim, kernel_size)
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.dilation = dilation
        self.ceil_mode = ceil_mode
        for name in "kernel_size", "stride", "dilation":
            per_axis(name, getattr(self, name), self.ndim, 1)
        stored_padding(padding, self.ndim)
        check_flags(ceil_mode=ceil_mode)

    def extra_repr(self) -> str:
        names = ["kernel_size", "stride", "padding", "dilation", "ceil_mode"]
        if self._fixed_ndim is None:
            names.append("ndim")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class MaxPool(_Pool):
    """`skimconv.max_pool` as a layer, with the arguments of `torch.nn.MaxPool2d`.

    The number of spatial axes comes from a tuple `kernel_size`, or else from `ndim`.
    """

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        ndim: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode, ndim)
        check_flags(return_indices=return_indices)
        self.return_indices = return_indices

    def forward(
        self,
        input: Map | None = None,  # noqa: A002
        *,
        sites: SparseTensor | None = None,
        x: Map | None = None,
    ) -> Map | tuple[Map, Tensor]:
        windows = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        x = one_input(input, x)
        return max_pool(x, *windows, self.return_indices, ndim=self.ndim, sites=sites)


class AvgPool(_Pool):
    """`skimconv.avg_pool` as a layer, with the arguments of `torch.nn.AvgPool2d`.

    The number of spatial axes comes from a tuple `kernel_size`, or else from `ndim`.
    """

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        dilation: Ints = 1,
        ndim: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode, ndim)
        check_flags(count_include_pad=count_include_pad)
        self.count_include_pad = count_include_pad
        self.divisor_override = checked_divisor(divisor_override)

    def forward(
        self,
        input: Map | None = None,  # noqa: A002
        *,
        sites: SparseTensor | None = None,
        x: Map | None = None,
    ) -> Map:
        windows = self.kernel_size, self.stride, self.padding, self.ceil_mode
        divisor = self.count_include_pad, self.divisor_override
        x = one_input(input, x)
        return avg_pool(x, *windows, *divisor, dilation=self.dilation, ndim=self.ndim, sites=sites)


class MaxPool1d(MaxPool):
    _fixed_ndim = 1


class MaxPool2d(MaxPool):
    _fixed_ndim = 2


class MaxPool3d(MaxPool):
    _fixed_ndim = 3


class MaxPool4d(MaxPool):
    _fixed_ndim = 4


class AvgPool1d(AvgPool):
    _fixed_ndim = 1


class AvgPool2d(AvgPool):
    _fixed_ndim = 2


class AvgPool3d(AvgPool):
    _fixed_ndim = 3


class AvgPool4d(AvgPool):
    _fixed_ndim = 4
