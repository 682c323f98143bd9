"""PyTorch's convolution layers, with `skimconv.conv` for their arithmetic and nothing else new."""

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd, _ConvTransposeNd
from torch.nn.utils import parametrize

from skimconv.models.copying import set_class
from skimconv.ops.checks import FLOAT_DTYPES
from skimconv.ops.conv import conv, conv_transpose


class _Forward(_ConvNd):
    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        settings = self.stride, self.padding, self.dilation, self.groups
        return conv(x, weight, bias, *settings, padding_mode=self.padding_mode)


class _Transposed(_ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:  # noqa: A002
        geometry = self.stride, self.padding, self.kernel_size, len(self.stride), self.dilation
        extra = self._output_padding(input, output_size, *geometry)  # type: ignore[arg-type]
        settings = self.stride, self.padding, tuple(extra), self.groups, self.dilation
        return conv_transpose(input, self.weight, self.bias, *settings)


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


def is_depthwise(layer: nn.Module) -> bool:
    groups = getattr(layer, "groups", 1)
    return groups != 1 and groups == getattr(layer, "in_channels", None)


def swap_depthwise(layer: nn.Module) -> None:
    """In place. A subclass may compute anything, so only PyTorch's own classes are swapped."""
    ours = _OURS.get(parametrize.type_before_parametrizations(layer))
    if ours and all(each.dtype in FLOAT_DTYPES for each in layer.parameters()):
        set_class(layer, ours)
