"""The residual blocks, with the names that checkpoints give their layers."""

from typing import ClassVar

from torch import nn

from skimconv.compat.minkowski.conv import MinkowskiConvolution
from skimconv.compat.minkowski.norms import MinkowskiBatchNorm
from skimconv.compat.minkowski.rowwise import MinkowskiReLU
from skimconv.compat.minkowski.tensors import SparseTensor

__all__ = ["BasicBlock", "Bottleneck"]


class _Residual(nn.Module):
    """`conv1`, `norm1`, `conv2`, ... with ReLUs between, and one after the shortcut is added."""

    expansion: ClassVar[int]
    _KERNEL_SIZES: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        kernels = self._KERNEL_SIZES
        widths = [inplanes, *[planes] * (len(kernels) - 1), planes * self.expansion]
        for at, size in enumerate(kernels):
            window = size, stride if at == kernels.index(3) else 1, dilation if size > 1 else 1
            conv = MinkowskiConvolution(widths[at], widths[at + 1], *window, dimension=dimension)
            norm = MinkowskiBatchNorm(widths[at + 1], momentum=bn_momentum)
            self.add_module(f"conv{at + 1}", conv)
            self.add_module(f"norm{at + 1}", norm)
        self.relu = MinkowskiReLU(inplace=True)
        self.downsample = downsample

    def forward(self, x: SparseTensor) -> SparseTensor:
        y = x
        for number in range(1, len(self._KERNEL_SIZES) + 1):
            y = getattr(self, f"conv{number}")(y if number == 1 else self.relu(y))
            y = getattr(self, f"norm{number}")(y)
        y += x if self.downsample is None else self.downsample(x)
        result: SparseTensor = self.relu(y)
        return result


class BasicBlock(_Residual):
    expansion, _KERNEL_SIZES = 1, (3, 3)


class Bottleneck(_Residual):
    expansion, _KERNEL_SIZES = 4, (1, 3, 1)
