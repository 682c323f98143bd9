"""The pooling layers."""

# ruff: noqa: A002 - `input` is the name that callers know from spconv

from typing import Any, ClassVar

import torch
from torch import Tensor

from skimconv.compat.spconv.core import ConvAlgo, SparseConvTensor, known_sites, moved, native
from skimconv.compat.spconv.modules import SparseModule
from skimconv.compat.spconv.repeats import Repeats
from skimconv.compat.spconv.window import Sizes, WindowLayer
from skimconv.operands.sparse import SparseTensor
from skimconv.ops.pool import avg_pool, global_pool, max_pool


class _Pool(WindowLayer):
    """With `subm`, the window is centred on each site, and `stride` and `padding` are ignored."""

    def __init__(
        self,
        ndim: int,
        kernel_size: Sizes = 3,
        stride: Sizes | None = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        indice_key: str | None = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        geometry = kernel_size, kernel_size if stride is None else stride, padding, dilation
        super().__init__(ndim, *geometry, indice_key, algo, record_voxel_count and not subm, name)
        self.subm = subm

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        self._check_input(input)
        self._check_key_is_free(input)
        known = known_sites(input)
        if not self.subm:
            y = self._pool(input, stride=self.stride, padding=self.padding)
            return self._at_new_sites(input, y)
        self._check_kernel_is_odd()
        y = self._pool(input, stride=1, padding="same", sites=known.sites)
        return self._recorded(moved(input, y.features, known), known, known)

    def _pool(self, x: SparseConvTensor, **options: Any) -> SparseTensor:
        raise NotImplementedError


class SparseMaxPool(_Pool):
    def _pool(self, x: SparseConvTensor, **options: Any) -> SparseTensor:
        # spconv's running maximum starts at 0, and neither a negative number nor NaN replaces it.
        positive = x.replace_feature(torch.where(x.features > 0, x.features, 0))
        merged = native(positive, Repeats.maxima)
        y: SparseTensor = max_pool(merged, self.kernel_size, dilation=self.dilation, **options)
        return y


class SparseAvgPool(_Pool):
    def _pool(self, x: SparseConvTensor, **options: Any) -> SparseTensor:
        means = avg_pool(native(x), self.kernel_size, dilation=self.dilation, **options)
        if not known_sites(x).repeats:
            return means
        return means / avg_pool(_row_counts(x), self.kernel_size, dilation=self.dilation, **options)


class SparseGlobalMaxPool(SparseModule):
    def forward(self, input: SparseConvTensor) -> Tensor:
        return global_pool(native(input, Repeats.maxima), "max")


class SparseGlobalAvgPool(SparseModule):
    def forward(self, input: SparseConvTensor) -> Tensor:
        means = global_pool(native(input), "mean")
        if not known_sites(input).repeats:
            return means
        return means / global_pool(_row_counts(input), "mean").clamp(min=1)


def _row_counts(x: SparseConvTensor) -> SparseTensor:
    """Of each site. Their mean turns a mean over sites into one over rows."""
    return native(x.replace_feature(x.features.new_ones(len(x.indices), 1)))


class _OfFixedRank(_Pool):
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
        geometry = kernel_size, stride, padding, dilation
        super().__init__(self._ndim, *geometry, indice_key, False, algo, record_voxel_count, name)


class SparseMaxPool1d(_OfFixedRank, SparseMaxPool):
    _ndim = 1


class SparseMaxPool2d(_OfFixedRank, SparseMaxPool):
    _ndim = 2


class SparseMaxPool3d(_OfFixedRank, SparseMaxPool):
    _ndim = 3


class SparseMaxPool4d(_OfFixedRank, SparseMaxPool):
    _ndim = 4


class SparseAvgPool1d(_OfFixedRank, SparseAvgPool):
    _ndim = 1


class SparseAvgPool2d(_OfFixedRank, SparseAvgPool):
    _ndim = 2


class SparseAvgPool3d(_OfFixedRank, SparseAvgPool):
    _ndim = 3
