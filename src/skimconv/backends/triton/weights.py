"""A weight's taps as the kernels read them."""

from torch import Tensor

from skimconv.geometry import Walk


def by_output(weight: Tensor, groups: int, inputs_first: bool) -> Tensor:
    """A view [groups, outputs, inputs, *kernel], whether the weight is a transposed one or not."""
    grouped = weight.unflatten(0, (groups, -1))
    return grouped.transpose(1, 2) if inputs_first else grouped


def taps_of(weight: Tensor, walk: Walk) -> Tensor:
    """A view of the taps that `walk` uses, on the last axes."""
    taps = walk.kernel_coordinates
    if tuple(map(len, taps)) == weight.shape[-len(taps) :]:
        return weight
    whole = [slice(None)] * (weight.ndim - len(taps))
    return weight[(*whole, *(slice(each.start, None, each.step) for each in taps))]


def packed(grouped: Tensor) -> Tensor:
    """[groups, outputs, *kernel, inputs], copied on every call unless it is channels-last."""
    return grouped.movedim(2, -1).contiguous()
