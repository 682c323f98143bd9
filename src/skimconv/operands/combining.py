"""What Python's operators and PyTorch's functions do with a `SparseTensor`.

The class calls these and they build its instances, so each module names the other only in calls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from skimconv.operands import rowwise, sample_norms, samples, sparse, traced_norm
from skimconv.operands.reduce import rows_or_zeros
from skimconv.operands.site_operators import rows_at, united
from skimconv.operands.sites import Sites

if TYPE_CHECKING:
    from skimconv.operands.sparse import SparseTensor

Operand: TypeAlias = "SparseTensor | Tensor | float"

_SAMPLE_WISE: dict[Callable[..., Any], Callable[..., Tensor]] = {
    F.group_norm: sample_norms.group_norm,
    F.instance_norm: sample_norms.instance_norm,
}


def torch_function(
    function: Callable[..., Any], arguments: Sequence[Any], named: dict[str, Any]
) -> SparseTensor:
    if function in rowwise.CONCATENATION:
        return _concatenate(*arguments, **named)
    if function in rowwise.ARITHMETIC:
        return combine(function, *arguments, **named)
    if (name := getattr(function, "__name__", "")) in rowwise.REFLECTED:
        return combine(rowwise.REFLECTED[name], *arguments[::-1])
    if arguments and isinstance(x := arguments[0], sparse.SparseTensor):
        rest = arguments[1:]
        if function in rowwise.ROW_WISE:
            rowwise.check_dim(function, rest, named)
            if function is F.batch_norm and torch.compiler.is_compiling():
                function = traced_norm.batch_norm
            return x.with_features(function(x.features, *rest, **named))
        if function in _SAMPLE_WISE:
            sparse.check_rows(x)
            return x.with_features(_SAMPLE_WISE[function](x.features, x.sites, *rest, **named))
    raise rowwise.refusal(function)


def combine(operation: Callable[..., Tensor], *operands: Operand, **named: Any) -> SparseTensor:
    """Sparse operands meet site by site. Plain ones meet the features, or else the dense tensor."""
    sites = all_sites([each for each in operands if isinstance(each, sparse.SparseTensor)])
    rows = [_as_rows(each, sites) for each in operands]
    if not torch.compiler.is_compiling():  # there the number of rows is a symbol
        _check_broadcast([each.shape for each in rows if isinstance(each, Tensor)], sites)
    return sparse.at_sites(operation(*rows, **named), sites)


def all_sites(tensors: Sequence[SparseTensor]) -> Sites:
    first = tensors[0].sites
    for other in tensors[1:]:
        sparse.check_same_grid("another operand", other, first.grid, first.keys.device)
    return united([each.sites for each in tensors])


def features_at(x: SparseTensor, sites: Sites) -> Tensor:
    if (rows := rows_at(x.sites, sites)) is None:
        return x.features
    sparse.check_rows(x)
    return rows_or_zeros(x.features, rows)


def _as_rows(operand: Operand, sites: Sites) -> Tensor | float:
    if isinstance(operand, sparse.SparseTensor):
        return features_at(operand, sites)
    if isinstance(operand, Tensor) and operand.ndim == 1 + len(sites.grid):
        return samples.read_at(operand, sites)
    return operand


def _check_broadcast(shapes: Sequence[torch.Size], sites: Sites) -> None:
    leading = {shape[:-1] for shape in shapes} - {(), (1,), (len(sites),)}
    widths = {shape[-1:] for shape in shapes} - {(), (1,)}
    if leading or len(widths) > 1:
        shown = " and ".join(str(list(shape)) for shape in shapes)
        advice = ": x.broadcast(rows) gives each site the row of its sample"
        raise ValueError(
            f"the operands' features are {shown}, but must broadcast to [n, C]"
            + (advice if (sites.batch_size,) in leading else "")
        )


def _concatenate(tensors: Sequence[SparseTensor], dim: int = 0) -> SparseTensor:
    for number, each in enumerate(tensors):
        sparse.check_is_sparse(f"tensors[{number}]", each)
    if dim in (1, -1):
        sites = all_sites(tensors)
        return sparse.at_sites(torch.cat([features_at(each, sites) for each in tensors], 1), sites)
    if dim != 0:
        raise ValueError(f"dim is {dim}, but must be 0 to join batches or 1 to join channels")
    first = tensors[0]
    for number, each in enumerate(tensors):
        sparse.check_rows(each)
        if each.rank != first.rank or each.features.shape[1] != first.features.shape[1]:
            raise ValueError(
                f"tensors[{number}] has dense_shape {list(each.dense_shape)}, but must have the "
                f"channels and the number of axes of tensors[0], {list(first.dense_shape)}"
            )
    features = torch.cat([each.features for each in tensors])
    return sparse.at_sites(features, samples.joined([each.sites for each in tensors]))
