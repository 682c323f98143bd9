"""`MinkowskiOps`: joining and pruning tensors, and the passage to and from dense ones."""

# ruff: noqa: A002 - `input` and `format` are the names that callers know from MinkowskiEngine

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.compat.minkowski.layers import MinkowskiModuleBase
from skimconv.compat.minkowski.rows import Rows, check_is, check_same_rows
from skimconv.compat.minkowski.rowwise import MinkowskiLinear as MinkowskiLinear
from skimconv.compat.minkowski.tensors import SparseTensor, TensorField, at_key
from skimconv.core.checks import check_strided
from skimconv.core.private import eager
from skimconv.operands import sparse as native


def cat(*sparse_tensors: Any) -> Any:
    """The channels of tensors with one key, given one by one or as a list."""
    is_listed = len(sparse_tensors) == 1 and isinstance(sparse_tensors[0], (list, tuple))
    tensors: Sequence[Rows] = sparse_tensors[0] if is_listed else sparse_tensors
    if not tensors:
        raise ValueError("sparse_tensors is empty, but must hold one or more")
    for number, each in enumerate(tensors):
        check_same_rows(f"sparse_tensors[{number}]", each, tensors[0])
    return tensors[0].with_features(torch.cat([each.F for each in tensors], 1))


class MinkowskiUnion(MinkowskiModuleBase):
    """The sum of its inputs, on all their sites."""

    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        if len(inputs) < 2:
            raise ValueError(f"there are {len(inputs)} inputs, but a union takes two or more")
        for number, each in enumerate(inputs):
            check_is(f"inputs[{number}]", each, SparseTensor)
        return functools.reduce(operator.add, inputs)


class MinkowskiPruning(MinkowskiModuleBase):
    @eager
    def forward(self, input: SparseTensor, mask: Tensor) -> SparseTensor:
        """The rows where `mask` is set, in their order."""
        check_is("input", input, SparseTensor)
        check_strided("mask", mask)
        if mask.dtype not in (torch.bool, torch.uint8):
            raise TypeError(f"mask is {mask.dtype}, but must be torch.bool")
        if mask.ndim > 1 or mask.numel() != len(input):
            raise ValueError(f"mask has shape {list(mask.shape)}, but must have [{len(input)}]")
        keep = mask.bool().reshape(-1).to(input.device)  # `squeeze` leaves a lone flag no axis
        return at_key(input.F[keep], input, input.coordinate_manager.prune(input._key, keep))


def to_sparse(
    x: Tensor,
    format: str | None = None,
    coordinates: Tensor | None = None,
    device: torch.device | str | None = None,
) -> SparseTensor:
    """The cells with a non-zero channel. `format`, such as `"BXXC"`, places the channels."""
    check_strided("x", x)
    if coordinates is not None:
        raise ValueError("coordinates is given, but only to_sparse_all takes any")
    if format is not None:
        if len(format) != x.ndim or format[:1] != "B" or sorted(format.replace("X", "")) != [*"BC"]:
            raise ValueError(
                f"format is {format!r}, but must have a letter for each of the {x.ndim} axes of x: "
                "B first, one C, and X for the others"
            )
        x = x.movedim(format.index("C"), 1)
    found = native.SparseTensor.from_dense(x)
    return SparseTensor(found.features, found.coords, device=device)


def dense_coordinates(shape: Sequence[int]) -> Tensor:
    """Every cell of `[B, C, *grid]`, as ascending int32 `[n, 1 + D]`."""
    if len(shape) < 3:
        raise ValueError(f"shape is {list(shape)}, but must be [B, C, *spatial]")
    return torch.ones(shape[0], *shape[2:], dtype=torch.bool, device="cpu").nonzero().int()


def to_sparse_all(dense_tensor: Tensor, coordinates: Tensor | None = None) -> SparseTensor:
    """Every cell, zero or not."""
    check_strided("dense_tensor", dense_tensor)
    coordinates = dense_coordinates(dense_tensor.shape) if coordinates is None else coordinates
    return SparseTensor(dense_tensor.movedim(1, -1).flatten(0, -2), coordinates)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """Of a field or a dense tensor. As in 0.5.4, `remove_zeros` acts only with `coordinates`."""

    def __init__(self, remove_zeros: bool = True, coordinates: Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: TensorField | Tensor) -> SparseTensor:
        if isinstance(input, TensorField):
            return input.sparse()
        if self.remove_zeros and self.coordinates is not None:
            return to_sparse(input)
        return to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    def __init__(self, shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> Tensor:
        check_is("input", input, SparseTensor)
        return input.dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    def forward(self, x: Rows) -> Tensor:
        check_is("x", x)
        return x.F
