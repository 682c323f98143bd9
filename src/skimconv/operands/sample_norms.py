"""Group and instance norm of a matrix of features, with statistics from each sample's sites."""

import torch
import torch.nn.functional as F
from torch import Tensor

from skimconv.core.checks import check_alike, check_shape
from skimconv.core.memory import wide_dtype
from skimconv.operands.reduce import reduce_rows, row_counts
from skimconv.operands.samples import sample_of_each_row
from skimconv.operands.sites import Sites


def group_norm(
    features: Tensor,
    sites: Sites,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    _check_operands(features, weight=weight, bias=bias)
    if num_groups < 1 or features.shape[1] % num_groups:
        raise ValueError(
            f"num_groups is {num_groups}, but must be positive and divide the "
            f"{features.shape[1]} channels of x"
        )
    return _normalised(features, sites, num_groups, weight, bias, eps)[0]


def instance_norm(
    features: Tensor,
    sites: Sites,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    _check_operands(
        features, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    if not use_input_stats:
        return F.batch_norm(features, running_mean, running_var, weight, bias, eps=eps)
    y, mean, variance = _normalised(features, sites, features.shape[1], weight, bias, eps)
    if running_mean is not None:
        _follow(running_mean, mean, _counts(sites) > 0, momentum)
    if running_var is not None:
        counts = _counts(sites)
        _follow(running_var, variance * counts / (counts - 1).clamp(min=1), counts > 1, momentum)
    return y


def _check_operands(features: Tensor, **for_each_channel: Tensor | None) -> None:
    check_alike(features)
    for name, given in for_each_channel.items():
        if given is not None:
            check_shape(name, given, (features.shape[1],))


def _normalised(
    features: Tensor,
    sites: Sites,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean and the variance, each [N, groups]."""
    samples = sample_of_each_row(sites)

    def mean_of(grouped: Tensor) -> Tensor:
        return reduce_rows(grouped.mean(2), samples, sites.batch_size, "mean")

    width = features.shape[1] // max(groups, 1)
    wide = features.to(wide_dtype(features)).unflatten(1, (groups, width))
    mean = mean_of(wide)
    centred = wide - mean.index_select(0, samples)[:, :, None]
    variance = mean_of(centred.square())
    y = (centred * (variance + eps).index_select(0, samples).rsqrt()[:, :, None]).flatten(1)
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    return y.to(features.dtype), mean, variance


def _counts(sites: Sites) -> Tensor:
    return row_counts(sample_of_each_row(sites), sites.batch_size)


def _follow(running: Tensor, values: Tensor, is_known: Tensor, momentum: float) -> None:
    """Move `running` [C] towards the mean of those samples' `values` [N, C] that are known."""
    with torch.no_grad():
        known = is_known.sum()
        mean = torch.where(is_known, values.detach(), 0).sum(0) / known
        update_running(running, mean, known > 0, momentum)


def update_running(running: Tensor, new: Tensor, is_known: Tensor, momentum: float) -> None:
    running.copy_(torch.where(is_known, running + momentum * (new - running), running))
