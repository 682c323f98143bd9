"""Convolution layers."""

import math
from abc import ABCMeta
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.types import Device

from skimconv.core.checks import check_strided
from skimconv.geometry import PADDING_MODES
from skimconv.nn.arguments import layer_rank, one_input, stored_padding
from skimconv.operands.pruned import PrunedWeight
from skimconv.operands.sparse import Map, SparseTensor
from skimconv.ops.arguments import Ints, Padding, integer, padding_pairs, per_axis
from skimconv.ops.conv import conv, conv_transpose


class _Convolution(nn.Module):
    """The settings and parameters of both directions, under PyTorch's names."""

    transposed: ClassVar[bool]
    _fixed_ndim: ClassVar[int | None] = None
    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        ndim: int | None = None,
    ) -> None:
        # Where a class of PyTorch's is among the bases, it only lends its name.
        lent = [kind for kind in type(self).__mro__ if kind.__module__ == nn.Conv1d.__module__]
        last: Any = lent[-1] if lent else _Convolution
        super(last, self).__init__()
        self.ndim = rank = layer_rank(type(self).__name__, self._fixed_ndim, ndim, kernel_size)
        self.in_channels = integer("in_channels", in_channels, 0)
        self.out_channels = integer("out_channels", out_channels, 0)
        self.kernel_size = tuple(per_axis("kernel_size", kernel_size, rank, 1))
        self.stride = tuple(per_axis("stride", stride, rank, 1))
        self.padding = stored_padding(padding, rank)
        self.dilation = tuple(per_axis("dilation", dilation, rank, 1))
        self.output_padding = (0,) * rank
        self.groups = integer("groups", groups, 1)
        self.padding_mode = padding_mode
        for name, count in ("in_channels", in_channels), ("out_channels", out_channels):
            if count % groups:
                raise ValueError(f"groups is {groups}, but must divide {name}, {count}")
        modes = PADDING_MODES[:1] if self.transposed else PADDING_MODES
        if padding_mode not in modes:
            raise ValueError(f"padding_mode is {padding_mode!r}, but must be {' or '.join(modes)}")
        outer, inner = (
            (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        )
        self._create_parameters((outer, inner // groups, *self.kernel_size), bias, device, dtype)

    def _create_parameters(
        self, shape: tuple[int, ...], bias: bool, device: Device, dtype: torch.dtype | None
    ) -> None:
        weight = torch.empty(shape, device=device, dtype=dtype)
        self.weight = nn.Parameter(weight)
        self.register_parameter(
            "bias", nn.Parameter(weight.new_empty(self.out_channels)) if bias else None
        )
        self.reset_parameters()

    def _operand(self) -> Tensor | PrunedWeight:
        return self.weight

    def reset_parameters(self) -> None:
        """Uniform within 1 / sqrt(fan-in), drawn as PyTorch draws it: a seed gives its values."""
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            fan_in = math.prod(self.weight.shape[1:])
            bound = 1 / math.sqrt(fan_in) if fan_in else 0
            nn.init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self.ndim, (1,) * self.ndim
        settings = {
            "kernel_size": (self.kernel_size, None),
            "stride": (self.stride, None),
            "padding": (self.padding, zeros),
            "dilation": (self.dilation, ones),
            "output_padding": (self.output_padding, zeros),
            "groups": (self.groups, 1),
            "bias": (self.bias is not None, True),
            "padding_mode": (self.padding_mode, "zeros"),
        }
        shown = [f"{name}={value}" for name, (value, usual) in settings.items() if value != usual]
        return ", ".join([str(self.in_channels), str(self.out_channels), *shown])


class Conv(_Convolution):
    """`skimconv.conv` as a layer, with the arguments of `torch.nn.Conv2d`.

    The number of spatial axes comes from a tuple `kernel_size`, or else from `ndim`.
    """

    transposed = False

    def forward(
        self,
        input: Map | None = None,  # noqa: A002
        mask: Tensor | None = None,
        *,
        sites: SparseTensor | None = None,
        x: Map | None = None,
    ) -> Map:
        """The result at the output positions in `mask`, and 0 elsewhere; if sparse, at `sites`."""
        settings = self.stride, self.padding, self.dilation, self.groups
        x, weight, mode = one_input(input, x), self._operand(), self.padding_mode
        return conv(x, weight, self.bias, *settings, padding_mode=mode, mask=mask, sites=sites)


class _Transposed(_Convolution):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        ndim: int | None = None,
    ) -> None:
        settings = kernel_size, stride, padding, dilation, groups, bias, padding_mode
        super().__init__(in_channels, out_channels, *settings, device, dtype, ndim=ndim)
        self.output_padding = tuple(per_axis("output_padding", output_padding, self.ndim, 0))

    def forward(
        self,
        input: Map | None = None,  # noqa: A002
        mask: Tensor | Sequence[int] | None = None,
        output_size: Sequence[int] | None = None,
        *,
        sites: SparseTensor | None = None,
        x: Map | None = None,
    ) -> Map:
        """The result at the output positions in `mask`, and 0 elsewhere; if sparse, at `sites`.

        `output_size`, the spatial sizes or the whole shape, chooses `output_padding` for this
        call. It may also stand in second place, where PyTorch has it.
        """
        x = one_input(input, x)
        if isinstance(mask, (tuple, list)) and output_size is None:
            mask, output_size = None, mask
        extra = self.output_padding if output_size is None else self._padding_for(x, output_size)
        settings = self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        return conv_transpose(x, self._operand(), *settings, mask=mask, sites=sites)  # type: ignore[arg-type]

    def _padding_for(self, x: Map, output_size: Sequence[int]) -> tuple[int, ...]:
        if not isinstance(x, SparseTensor):
            check_strided("x", x)
        shape = x.dense_shape if isinstance(x, SparseTensor) else x.shape
        if not isinstance(output_size, (tuple, list)):
            raise TypeError(f"output_size is {output_size!r}, but must be a sequence of integers")
        if len(shape) <= self.ndim or len(output_size) not in (self.ndim, len(shape)):
            raise ValueError(
                f"output_size is {list(output_size)} and x has shape {list(shape)}, but both "
                f"must end in {self.ndim} spatial axes, after the same other axes or none"
            )
        wanted = per_axis("output_size", output_size[-self.ndim :], self.ndim, 1)
        spans = [(k - 1) * gap + 1 for k, gap in zip(self.kernel_size, self.dilation, strict=True)]
        upsampled = [n * step for n, step in zip(shape[-self.ndim :], self.stride, strict=True)]
        extra = []
        for axis, pair in enumerate(padding_pairs(self.padding, upsampled, spans, self.stride)):
            step, least = self.stride[axis], upsampled[axis]
            if self.padding != "same":
                least = least - step + spans[axis] - sum(pair)
            if not least <= wanted[axis] < least + step:
                raise ValueError(
                    f"output_size is {wanted[axis]} on spatial axis {axis}, but for x of shape "
                    f"{list(shape)} it must be from {least} to {least + step - 1}"
                )
            extra.append(wanted[axis] - least)
        return tuple(extra)


# `spectral_norm` finds the axis of the outputs by `isinstance` with PyTorch's three classes. So a
# layer derives from that of its rank, or else from the first. `ConvTranspose` is a virtual base
# where a real one would bring in the wrong class.
class ConvTranspose(_Transposed, nn.ConvTranspose1d, metaclass=ABCMeta):  # type: ignore[misc]
    """`skimconv.conv_transpose` as a layer, with the arguments of `torch.nn.ConvTranspose2d`.

    The number of spatial axes comes from a tuple `kernel_size`, or else from `ndim`.
    """


class Conv1d(Conv):
    _fixed_ndim = 1


class Conv2d(Conv):
    _fixed_ndim = 2


class Conv3d(Conv):
    _fixed_ndim = 3


class Conv4d(Conv):
    _fixed_ndim = 4


class ConvTranspose1d(ConvTranspose):
    _fixed_ndim = 1


@ConvTranspose.register
class ConvTranspose2d(_Transposed, nn.ConvTranspose2d):  # type: ignore[misc]
    _fixed_ndim = 2


@ConvTranspose.register
class ConvTranspose3d(_Transposed, nn.ConvTranspose3d):  # type: ignore[misc]
    _fixed_ndim = 3


class ConvTranspose4d(ConvTranspose):
    _fixed_ndim = 4
