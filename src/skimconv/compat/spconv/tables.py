"""Modules that make or merge lists of sparse tensors."""

# ruff: noqa: A002 - `input` is the name that callers know from spconv

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from skimconv.compat.spconv.core import SparseConvTensor, check_is_spconv_tensor
from skimconv.compat.spconv.functional import sparse_add
from skimconv.compat.spconv.modules import SparseModule
from skimconv.core import private


class ConcatTable(SparseModule):
    """Gives the same input to each child, and returns their results as a list."""

    def forward(self, input: Any) -> list[Any]:
        return [child(input) for child in private.children_of(self).values() if child is not None]

    def add(self, module: nn.Module) -> ConcatTable:
        self.add_module(str(len(private.children_of(self))), module)
        return self


class AddTable(SparseModule):
    """Sums row by row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        first, *others = _aligned_features(input)
        return input[0].replace_feature(sum(others, first))


class JoinTable(SparseModule):
    """Joins channels row by row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        joined = torch.cat(_aligned_features(input), 1)
        return input[0].replace_feature(joined)


class AddTableMisaligned(SparseModule):
    """Sums site by site."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


def _aligned_features(tensors: Sequence[SparseConvTensor]) -> list[Tensor]:
    def extent(x: SparseConvTensor) -> tuple[object, ...]:
        return x.batch_size, list(x.spatial_shape), list(x.features.shape)

    if len(tensors) < 2:
        raise ValueError(f"input has {len(tensors)} tensors, but needs at least two")
    for number, each in enumerate(tensors):
        check_is_spconv_tensor(f"input[{number}]", each)
        if extent(each) != extent(tensors[0]):
            raise ValueError(
                f"input[{number}] has batch size, spatial_shape and features {extent(each)}, but "
                f"must have those of input[0], {extent(tensors[0])}"
            )
    return [each.features for each in tensors]
