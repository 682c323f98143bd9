"""The convolution layers. Their parameters have the names and shapes of MinkowskiEngine's."""

import math

import torch
from torch import Tensor, nn

from skimconv.compat.minkowski.axes import Sizes
from skimconv.compat.minkowski.kernels import KernelGenerator, generator_for
from skimconv.compat.minkowski.layers import OutputSites, WindowLayer
from skimconv.compat.minkowski.manager import CoordinateMapKey
from skimconv.compat.minkowski.options import ConvolutionMode
from skimconv.compat.minkowski.tensors import SparseTensor
from skimconv.core import private
from skimconv.core.precision import tf32_by
from skimconv.ops.arguments import integer
from skimconv.ops.coordinates import Coordinates


class _Weighted(WindowLayer):
    in_channels: int
    out_channels: int

    def _make_parameters(self, shape: tuple[int, ...], bias: bool) -> None:
        self.kernel = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(1, self.out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        channels = self.out_channels if self.is_transpose else self.in_channels
        bound = 1 / math.sqrt(channels * self.kernel_generator.kernel_volume)
        for parameter in self.kernel, self.bias:
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    @private.eager
    def _convolve(
        self,
        features: Tensor,
        source: Coordinates,
        target: Coordinates,
        weight: Tensor,
        groups: int = 1,
    ) -> Tensor:
        if features.shape[1] != self.in_channels:
            raise ValueError(
                f"input has {features.shape[1]} channels, but the layer takes {self.in_channels}"
            )
        bias = None if self.bias is None else self.bias.flatten()
        # MinkowskiEngine multiplies in float32, or with PyTorch's cuBLAS.
        with tf32_by(private.gpu_products_may_use_tf32):
            return self.kernel_generator.convolve(
                features, source, target, weight, bias, groups, self.is_transpose
            )

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {super().extra_repr()}"


class MinkowskiConvolutionBase(_Weighted):
    """`kernel` is `[K, Cin, Cout]`, or a matrix if it has one tap and no stride."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = -1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: int = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        kernel = generator_for(kernel_generator, kernel_size, stride, dilation, dimension)
        super().__init__(kernel, expand_coordinates)
        self.in_channels = integer("in_channels", in_channels, 1)
        self.out_channels = integer("out_channels", out_channels, 1)
        # In one dimension MinkowskiEngine overlooks the stride, and checkpoints have that shape.
        self.use_mm = kernel.kernel_volume == 1 and (kernel.keeps_stride or self.dimension == 1)
        taps = () if self.use_mm else (kernel.kernel_volume,)
        self._make_parameters((*taps, self.in_channels, self.out_channels), bias)

    def _output_key(self, x: SparseTensor, given: OutputSites) -> CoordinateMapKey:
        return x.coordinate_map_key if self.use_mm else super()._output_key(x, given)

    def _compute(self, features: Tensor, source: Coordinates, target: Coordinates) -> Tensor:
        kernel = self.kernel[None] if self.use_mm else self.kernel
        weight = kernel.permute(1, 2, 0) if self.is_transpose else kernel.permute(2, 1, 0)
        return self._convolve(features, source, target, weight)


class MinkowskiConvolution(MinkowskiConvolutionBase):
    """Its sites are the input's, rounded down to the new tensor stride."""


class MinkowskiConvolutionTranspose(MinkowskiConvolutionBase):
    """Its sites are the encoder's at the finer tensor stride, or else all that it reaches."""

    is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """Its sites are all that it reaches."""

    is_transpose = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = -1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: int = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        window = kernel_size, stride, dilation, bias, kernel_generator
        super().__init__(in_channels, out_channels, *window, True, convolution_mode, dimension)


class MinkowskiChannelwiseConvolution(_Weighted):
    """`kernel` is `[K, C]`."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: Sizes = -1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = -1,
    ) -> None:
        super().__init__(generator_for(kernel_generator, kernel_size, stride, dilation, dimension))
        self.in_channels = self.out_channels = integer("in_channels", in_channels, 1)
        self._make_parameters((self.kernel_generator.kernel_volume, self.in_channels), bias)

    def _compute(self, features: Tensor, source: Coordinates, target: Coordinates) -> Tensor:
        return self._convolve(features, source, target, self.kernel.T[:, None], self.in_channels)


class MinkowskiDepthwiseConvolution(MinkowskiChannelwiseConvolution):
    """The name in ConvNeXt-V2's fork."""
