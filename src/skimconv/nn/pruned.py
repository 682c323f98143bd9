"""Layers that store, multiply by and train only the weights that pruning has left.

A new one has no weights. They come from `from_dense`, `set_weight` or `load_state_dict`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from skimconv.core.checks import check_strided
from skimconv.nn import pruning
from skimconv.nn.arguments import applied_padding, one_input
from skimconv.nn.conv import Conv, ConvTranspose, _Transposed
from skimconv.nn.pruned_layer import PrunedLayer
from skimconv.operands.sparse import Map, SparseTensor
from skimconv.ops.arguments import Ints, Padding, integer
from skimconv.ops.conv import conv, conv_transpose


def _weight_shape(layer: nn.Module) -> tuple[int, ...]:
    """It gives the sizes. Surgery leaves the attributes for them stale, and no call reads those."""
    if isinstance(layer, PrunedLayer):
        return layer._dense_shape
    return tuple(pruning.current(layer, "weight").shape)


def _arguments(layer: Any, transposed: bool) -> dict[str, Any]:
    """Those that would build a convolution like `layer`, which may be PyTorch's."""
    outer, inner, *kernel_size = _weight_shape(layer)
    found = {
        name: getattr(layer, name) for name in ("stride", "dilation", "groups", "padding_mode")
    }
    channels = inner * layer.groups, outer
    found["in_channels"], found["out_channels"] = channels[::-1] if transposed else channels
    if transposed:
        found["output_padding"] = layer.output_padding
    padding, bias = applied_padding(layer), pruning.has_bias(layer)
    return found | {"kernel_size": kernel_size, "padding": padding, "bias": bias}


class PrunedConv(PrunedLayer, Conv):  # type: ignore[misc]
    """`Conv` with a `PrunedWeight`."""

    dense_kinds = Conv, nn.Conv1d, nn.Conv2d, nn.Conv3d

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
        settings = kernel_size, stride, padding, dilation, groups, bias, padding_mode
        dense = Conv(in_channels, out_channels, *settings, "meta", dtype, ndim=ndim)
        self._start_empty(dense, device)

    @classmethod
    def shaped_like(cls, layer: Any, device: Device, dtype: torch.dtype) -> "PrunedConv":
        return cls(**_arguments(layer, cls.transposed), device=device, dtype=dtype)

    def _new_dense(self) -> Conv:
        return Conv(**_arguments(self, self.transposed), device="meta")

    def forward(
        self,
        input: Map | None = None,  # noqa: A002
        mask: Tensor | None = None,
        *,
        sites: SparseTensor | None = None,
        x: Map | None = None,
    ) -> Map:
        """As `Conv.forward`."""
        settings = self.bias, self.stride, self.padding, self.dilation, self.groups
        x, weight, mode = one_input(input, x), self.pruned_weight, self.padding_mode
        return conv(x, weight, *settings, padding_mode=mode, mask=mask, sites=sites)

    def extra_repr(self) -> str:
        return f"{Conv.extra_repr(self)}, {super().extra_repr()}"


@ConvTranspose.register
class PrunedConvTranspose(PrunedLayer, _Transposed):  # type: ignore[misc]
    """`ConvTranspose` with a `PrunedWeight`."""

    dense_kinds = ConvTranspose, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d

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
        settings = kernel_size, stride, padding, output_padding, groups, bias, dilation
        dense = ConvTranspose(
            in_channels, out_channels, *settings, padding_mode, "meta", dtype, ndim=ndim
        )
        self._start_empty(dense, device)

    @classmethod
    def shaped_like(cls, layer: Any, device: Device, dtype: torch.dtype) -> "PrunedConvTranspose":
        return cls(**_arguments(layer, cls.transposed), device=device, dtype=dtype)

    def _new_dense(self) -> ConvTranspose:
        return ConvTranspose(**_arguments(self, self.transposed), device="meta")

    def forward(
        self,
        input: Map | None = None,  # noqa: A002
        mask: Tensor | Sequence[int] | None = None,
        output_size: Sequence[int] | None = None,
        *,
        sites: SparseTensor | None = None,
        x: Map | None = None,
    ) -> Map:
        """As `ConvTranspose.forward`."""
        x = one_input(input, x)
        if isinstance(mask, (tuple, list)) and output_size is None:
            mask, output_size = None, mask
        extra = self.output_padding if output_size is None else self._padding_for(x, output_size)
        settings = self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        return conv_transpose(x, self.pruned_weight, *settings, mask=mask, sites=sites)  # type: ignore[arg-type]

    def extra_repr(self) -> str:
        return f"{_Transposed.extra_repr(self)}, {super().extra_repr()}"


class PrunedLinear(PrunedLayer):
    """`torch.nn.Linear` with a `PrunedWeight`: a convolution of one tap along its input's rows."""

    dense_kinds = (nn.Linear,)
    _added_axes = (1,)
    in_features: int
    out_features: int

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = integer("in_features", in_features, 0), integer("out_features", out_features, 0)
        self._start_empty(nn.Linear(*sizes, bias, "meta", dtype), device)

    @classmethod
    def shaped_like(cls, layer: Any, device: Device, dtype: torch.dtype) -> "PrunedLinear":
        outputs, inputs = _weight_shape(layer)
        return cls(inputs, outputs, pruning.has_bias(layer), device, dtype)

    def _new_dense(self) -> nn.Linear:
        outputs, inputs = self._dense_shape
        return nn.Linear(inputs, outputs, pruning.has_bias(self), "meta")

    def forward(self, input: Map) -> Map:  # noqa: A002
        """`[*, in_features]` to `[*, out_features]`."""
        if isinstance(input, SparseTensor):
            return input.with_features(self.forward(input.features))
        check_strided("input", input)
        shape, (outputs, inputs) = input.shape, self._dense_shape
        if shape[-1:] != (inputs,):
            raise ValueError(f"input has shape {list(shape)}, but must end in {inputs}")
        rows = shape[:-1].numel()
        lines = (1, rows) if rows else (0, 1)  # a batch may be empty, but a line may not
        y = conv(input.reshape(*lines, inputs).mT, self.pruned_weight, self.bias)
        return y.mT.contiguous().view(*shape[:-1], outputs)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {super().extra_repr()}"
