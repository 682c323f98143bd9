"""What convolution and pooling layers share: their geometry, and their use of `indice_key`."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skimconv.compat.spconv.core import (
    ConvAlgo,
    IndiceData,
    KnownSites,
    SparseConvTensor,
    check_is_spconv_tensor,
    known_sites,
    moved,
)
from skimconv.compat.spconv.modules import SparseModule
from skimconv.operands.sparse import SparseTensor
from skimconv.ops.arguments import integer, per_axis

Sizes: TypeAlias = int | Sequence[int] | NDArray[np.integer[Any]]

_VOXEL_COUNT = "max_num_voxels_during_training"


class WindowLayer(SparseModule):
    subm = False
    transposed = False

    def __init__(
        self,
        ndim: int,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        indice_key: str | None,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        super().__init__(name)
        self.ndim = integer("ndim", ndim, 1)
        self.kernel_size = self._per_axis("kernel_size", kernel_size, 1)
        self.stride = self._per_axis("stride", stride, 1)
        self.padding = self._per_axis("padding", padding, 0)
        self.dilation = self._per_axis("dilation", dilation, 1)
        self.indice_key, self.algo = indice_key, algo or ConvAlgo.Native
        self.record_voxel_count = record_voxel_count
        if record_voxel_count:
            self.register_buffer(_VOXEL_COUNT, torch.zeros(1).int())

    def get_max_num_voxels(self) -> Tensor | None:
        return getattr(self, _VOXEL_COUNT, None)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "indice_key"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **named: Any
    ) -> None:
        if (most := self.get_max_num_voxels()) is not None:  # a checkpoint may lack it
            state_dict.setdefault(prefix + _VOXEL_COUNT, most.new_zeros(1, device="cpu"))
        super()._load_from_state_dict(state_dict, prefix, *arguments, **named)

    def _per_axis(self, name: str, value: Sizes, least: int) -> list[int]:
        plain = value.tolist() if isinstance(value, np.ndarray) else value
        return per_axis(name, plain, self.ndim, least)

    def _check_input(self, x: SparseConvTensor) -> None:
        check_is_spconv_tensor("input", x)
        if len(x.spatial_shape) != self.ndim:
            raise ValueError(
                f"input has spatial_shape {x.spatial_shape}, but this layer has {self.ndim} axes"
            )

    def _check_kernel_is_odd(self) -> None:
        if not all(size % 2 for size in self.kernel_size):
            raise ValueError(
                f"kernel_size is {self.kernel_size}, but must be odd in a submanifold layer"
            )

    def _check_key_is_free(self, x: SparseConvTensor) -> None:
        if x.find_indice_pair(self.indice_key):
            raise ValueError(
                f"indice_key is {self.indice_key!r}, as in an earlier layer, but a layer that "
                "pools or changes the sites needs a key of its own"
            )

    def _at_new_sites(self, x: SparseConvTensor, y: SparseTensor) -> SparseConvTensor:
        if (most := self.get_max_num_voxels()) is not None:
            most.clamp_(min=len(y.features))
        target = KnownSites.of(y)
        return self._recorded(moved(x, y.features, target), known_sites(x), target)

    def _recorded(
        self, y: SparseConvTensor, source: KnownSites, target: KnownSites
    ) -> SparseConvTensor:
        """`y` with a dict of its own, so that other branches from the input may use this key."""
        y.indice_dict = dict(y.indice_dict)
        if self.indice_key is not None:
            geometry = self.kernel_size, self.stride, self.padding, self.dilation
            entry = IndiceData(source, target, *geometry, self.subm, self.transposed)
            y.indice_dict.setdefault(self.indice_key, entry)
        return y
