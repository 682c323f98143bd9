"""PyTorch's convolution layers, with `skimconv.conv` for their arithmetic and nothing else new."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from skimconv.core import private
from skimconv.core.checks import FLOAT_DTYPES
from skimconv.nn.arguments import applied_padding
from skimconv.nn.conv import Conv, ConvTranspose
from skimconv.nn.copying import set_class
from skimconv.nn.inspection import patched_on_class
from skimconv.ops.conv import conv, conv_transpose


class _Forward:
    def _conv_forward(self: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        settings = self.stride, applied_padding(self), self.dilation, self.groups
        return conv(x, weight, bias, *settings, padding_mode=self.padding_mode)


class _Transposed:
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:  # noqa: A002
        weight = self.weight
        geometry = self.stride, self.padding, self.kernel_size, weight.ndim - 2, self.dilation
        extra = private.output_padding_rule_of(self)(input, output_size, *geometry)
        one_or_each = extra[0] if len(extra) == 1 else tuple(extra)
        settings = self.stride, self.padding, one_or_each, self.groups, self.dilation
        return conv_transpose(input, weight, self.bias, *settings)


class DepthwiseConv1d(_Forward, nn.Conv1d):
    pass


class DepthwiseConv2d(_Forward, nn.Conv2d):
    pass


class DepthwiseConv3d(_Forward, nn.Conv3d):
    pass


class DepthwiseConvTranspose1d(_Transposed, nn.ConvTranspose1d):
    pass


class DepthwiseConvTranspose2d(_Transposed, nn.ConvTranspose2d):
    pass


class DepthwiseConvTranspose3d(_Transposed, nn.ConvTranspose3d):
    pass


_OURS: dict[type, type[nn.Module]] = {
    nn.Conv1d: DepthwiseConv1d,
    nn.Conv2d: DepthwiseConv2d,
    nn.Conv3d: DepthwiseConv3d,
    nn.ConvTranspose1d: DepthwiseConvTranspose1d,
    nn.ConvTranspose2d: DepthwiseConvTranspose2d,
    nn.ConvTranspose3d: DepthwiseConvTranspose3d,
}


def is_depthwise(layer: Any) -> bool:
    """By the weight where it is at hand, since surgery leaves `in_channels` stale."""
    groups = getattr(layer, "groups", 1)
    if groups == 1:
        return False
    weight = private.parameters_of(layer).get("weight", vars(layer).get("weight"))
    if weight is None:
        return bool(groups == layer.in_channels)
    outer, inner = weight.shape[:2]
    return bool(outer == groups if layer.transposed else inner == 1)


def is_plain(tensor: Tensor) -> bool:
    """Floats that the kernels can read. A subclass may redefine any operation."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.dtype in FLOAT_DTYPES


def swap_depthwise(layer: nn.Module) -> None:
    """In place, if it is depthwise. A subclass may compute anything, so it stays as it is."""
    ours = _OURS.get(parametrize.type_before_parametrizations(layer))
    if ours and is_depthwise(layer) and _can_stand_in(ours, layer):
        set_class(layer, ours)


def restore_depthwise(layer: nn.Module) -> None:
    """In place, if `swap_depthwise` has swapped it."""
    for theirs, ours in _OURS.items():
        if type(layer) is ours:
            set_class(layer, theirs)


def _can_stand_in(ours: type, layer: Any) -> bool:
    """Ours is a subclass, so hooks and patches go on working, but for the method it overrides."""
    transposed, rank = issubclass(ours, _Transposed), int(ours.__name__[-2])
    hidden = {"functional", "forward" if transposed else "_conv_forward"}
    places = vars(layer), private.buffers_of(layer)
    held = (each.get(name) for each in places for name in ("weight", "bias"))
    tensors = [*layer.parameters(), *(each for each in held if isinstance(each, Tensor))]
    if patched_on_class(layer) & hidden or not all(map(is_plain, tensors)):
        return False
    settings = {name: getattr(layer, name) for name in ("stride", "dilation", "padding_mode")}
    if transposed:
        settings["output_padding"] = layer.output_padding
    kind = ConvTranspose if transposed else Conv
    try:  # PyTorch takes some forms of a setting that we do not
        kind(1, 1, 1, padding=applied_padding(layer), device="meta", ndim=rank, **settings)
    except (TypeError, ValueError):
        return False
    return True
