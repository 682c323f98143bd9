"""Prunes whole runs of input channels, since one int8 dot product serves a run of four."""

import numbers
from typing import TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from skimconv.nn import pruning
from skimconv.nn.conv import _Convolution
from skimconv.nn.pruned import PrunedLayer
from skimconv.ops.arguments import integer

Layer = TypeVar("Layer", bound=nn.Module)

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    _Convolution,
)


class BlockPruning(prune.BasePruningMethod):
    """Of the runs that `default_mask` has left, masks those of the least mean magnitude."""

    # With any other type, a second pruning would be given a slice of the weight, without its shape.
    PRUNING_TYPE = "global"

    def __init__(self, amount: float, size: int, transposed: bool, groups: int) -> None:
        self.amount, self.size, self.transposed, self.groups = amount, size, transposed, groups

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        is_kept = default_mask != 0
        is_left = self._means(is_kept) > 0
        count = self._count(int(is_left.sum()))
        scores = self._means(t.detach().abs().where(is_kept, 0))[is_left]
        stays = torch.ones_like(scores, dtype=torch.bool)
        stays[scores.argsort(stable=True)[:count]] = False  # so ties fall alike on every device
        kept_runs = is_left.masked_scatter(is_left, stays)
        run_of_channel = torch.arange(self._by_input(t).shape[-1], device=t.device) // self.size
        return default_mask * kept_runs[..., run_of_channel].movedim(-1, 1).reshape(t.shape)

    def _by_input(self, t: Tensor) -> Tensor:
        """With a group's input channels as the last axis."""
        if self.transposed:
            t = t.reshape(self.groups, len(t) // self.groups, *t.shape[1:])
        return t.movedim(1, -1)

    def _means(self, t: Tensor) -> Tensor:
        """Of each run. In half precision most of them would tie."""
        t = self._by_input(t).to(torch.promote_types(t.dtype, torch.float32))
        channels = t.shape[-1]
        size = max(min(self.size, channels), 1)
        lengths = (channels - torch.arange(0, channels, size, device=t.device)).clamp(max=size)
        runs = F.pad(t, (0, -channels % size)).reshape(*t.shape[:-1], len(lengths), size)
        return runs.sum(-1) / lengths

    def _count(self, left: int) -> int:
        if isinstance(self.amount, float):
            return round(self.amount * left)
        if self.amount > left:
            raise ValueError(
                f"amount is {self.amount}, but must be at most {left}, the runs that are left"
            )
        return self.amount


def prune_blocks(layer: Layer, amount: float, size: int = 4) -> Layer:
    """Prunes `layer.weight` in place, as `torch.nn.utils.prune` does, and returns the layer.

    A run is `size` input channels of one output channel and tap. Runs start at a group's first
    channel, so its last may be shorter. Those of the least mean magnitude are masked. `amount` is
    a share (a float) or a count (an int) of the runs that earlier pruning has left.
    """
    weight = _dense_weight(layer)
    transposed, groups = getattr(layer, "transposed", False), getattr(layer, "groups", 1)
    settings = _amount(amount), integer("size", size, 1), transposed, groups
    # PyTorch drops the hook of an earlier pruning if a later one raises, so a count is tried first.
    if isinstance(settings[0], int) and pruning.pruning_hooks(layer, "weight"):
        BlockPruning(*settings).compute_mask(weight, cast(Tensor, layer.weight_mask))
    # An earlier hook's `layer.weight` is that of the last call, from before the optimiser's step.
    BlockPruning.apply(layer, "weight", *settings, importance_scores=weight)  # type: ignore[no-untyped-call]
    return layer


def _amount(amount: object) -> float:
    if isinstance(amount, bool) or not isinstance(amount, numbers.Real):
        raise TypeError(f"amount is {amount!r}, but must be a share (a float) or a count (an int)")
    if isinstance(amount, numbers.Integral):
        if int(amount) < 0:
            raise ValueError(f"amount is {amount!r}, but a count must be at least 0")
        return int(amount)
    if not 0 <= float(amount) <= 1:
        raise ValueError(f"amount is {amount!r}, but a share must be from 0 to 1")
    return float(amount)


def _dense_weight(layer: nn.Module) -> Tensor:
    kind = type(layer).__name__
    if isinstance(layer, PrunedLayer):
        raise TypeError(f"layer is a {kind}, but must have a dense weight: prune its to_dense()")
    if not isinstance(layer, (nn.Linear, *_CONVOLUTIONS)):
        raise TypeError(
            f"layer is a {kind}, but must be one Linear or convolution of torch.nn or skimconv.nn"
        )
    if parametrize.is_parametrized(layer, "weight") or not pruning.sources(layer, "weight"):
        raise ValueError(
            "layer's weight is computed, but must be a parameter, pruned or not: "
            "remove its parametrization or hook first"
        )
    if nn.parameter.is_lazy(layer.weight):
        raise ValueError(f"layer is a {kind} without a weight yet: call it once first")
    weight = pruning.current(layer, "weight")
    if weight.is_meta:
        raise ValueError("layer's weight is on the meta device, but must have values")
    return weight
