"""Containers, and the small modules that pass a sparse tensor on."""

# ruff: noqa: A001, A002 - `input` is the name that callers know from spconv

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

from skimconv.compat.spconv.core import SparseConvTensor, check_is_spconv_tensor
from skimconv.core import private

T = TypeVar("T")


class SparseModule(nn.Module):
    """Marks a layer that takes whole sparse tensors, rather than their features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._sparse_unique_name = ""


def _on_features(function: Callable[[Tensor], Tensor], x: Any) -> Any:
    if isinstance(x, SparseConvTensor):
        return x.replace_feature(function(x.features))
    return function(x)


class SparseBatchNorm(nn.BatchNorm1d):
    def forward(self, input: Any) -> Any:
        return _on_features(super().forward, input)


class SparseSyncBatchNorm(nn.SyncBatchNorm):
    def forward(self, input: Any) -> Any:
        return _on_features(super().forward, input)


class SparseReLU(nn.ReLU):
    def forward(self, input: Any) -> Any:
        return _on_features(super().forward, input)


class SparseIdentity(nn.Identity):
    def forward(self, input: Any) -> Any:
        return _on_features(super().forward, input)


class Identity(nn.Module):
    def forward(self, input: T) -> T:
        return input

    def input_spatial_size(self, out_size: T) -> T:
        return out_size


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        check_is_spconv_tensor("x", x)
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x


def is_spconv_module(module: object) -> bool:
    return isinstance(module, (SparseModule, SparseBatchNorm, SparseReLU))


def is_sparse_conv(module: object) -> bool:
    from skimconv.compat.spconv.convolution import SparseConvolution  # which imports this module

    return isinstance(module, SparseConvolution)


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    for name, child in module.named_modules():
        if isinstance(child, SparseModule):
            child._sparse_unique_name = name


class SparseSequential(SparseModule):
    """Runs its children in order. Those that are not sparse modules get the features alone."""

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, module in args[0].items() if is_named else enumerate(args):
            self.add(module, str(name))
        for name, module in kwargs.items():
            self.add(module, name)

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in private.children_of(self):
            raise ValueError(f"name is {name!r}, but another child already has it")
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(private.children_of(self))

    def __iter__(self) -> Iterator[Any]:
        return iter(private.children_of(self).values())

    def __getitem__(self, idx: int) -> Any:
        if isinstance(idx, slice):
            raise TypeError(f"index is {idx}, but must be an integer")
        if not -len(self) <= idx < len(self):
            raise IndexError(f"index is {idx}, but there are {len(self)} children")
        return list(self)[idx]

    def forward(self, input: Any) -> Any:
        for child in self:
            if is_spconv_module(child):
                input = child(input)
            elif not _is_skipped(child, input):
                input = _on_features(child, input)
        return input


def _is_skipped(child: nn.Module, x: object) -> bool:
    """spconv skips every plain child if there are no rows, but parameters need their gradients."""
    is_empty = isinstance(x, SparseConvTensor) and not len(x.indices)
    return is_empty and next(child.parameters(), None) is None
