"""The pooling layers."""

# ruff: noqa: A002 - `input` is the name that callers know from spconv

from typing import ClassVar

import torch
from torch import Tensor

from skimconv.compat.spconv.core import ConvAlgo, SparseConvTensor, native
from skimconv.compat.spconv.modules import SparseModule
from skimconv.compat.spconv.window import Sizes, WindowLayer
from skimconv.operands.sparse import SparseTensor
from skimconv.ops.pool import avg_pool, global_pool, max_pool


class _Pool(WindowLayer):
    _ndim: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        geometry = kernel_size, kernel_size if stride is None else stride, padding, dilation
        super().__init__(self._ndim, *geometry, indice_key, algo, record_voxel_count, name)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        self._check_input(input)
        self._check_key_is_free(input)
        return self._at_new_sites(input, self._pool(native(input)))

    def _pool(self, x: SparseTensor) -> SparseTensor:
        raise NotImplementedError


class _MaxPool(_Pool):
    def _pool(self, x: SparseTensor) -> SparseTensor:
        # spconv's running maximum starts at 0, and neither a negative number nor NaN replaces it.
        positive = x.with_features(torch.where(x.features > 0, x.features, 0))
        return max_pool(positive, self.kernel_size, self.stride, self.padding, self.dilation)


class _AvgPool(_Pool):
    def _pool(self, x: SparseTensor) -> SparseTensor:
        return avg_pool(x, self.kernel_size, self.stride, self.padding, dilation=self.dilation)


class SparseGlobalMaxPool(SparseModule):
    def forward(self, input: SparseConvTensor) -> Tensor:
        return global_pool(native(input), "max")


class SparseGlobalAvgPool(SparseModule):
    def forward(self, input: SparseConvTensor) -> Tensor:
        return global_pool(native(input), "mean")


class SparseMaxPool1d(_MaxPool):
    _ndim = 1


class SparseMaxPool2d(_MaxPool):
    _ndim = 2


class SparseMaxPool3d(_MaxPool):
    _ndim = 3


class SparseMaxPool4d(_MaxPool):
    _ndim = 4


class SparseAvgPool1d(_AvgPool):
    _ndim = 1


class SparseAvgPool2d(_AvgPool):
    _ndim = 2


class SparseAvgPool3d(_AvgPool):
    _ndim = 3
