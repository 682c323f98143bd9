"""Finds the layers of a model that gain from a pruned weight, and swaps them in place."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from skimconv import nn as layers
from skimconv.core import private
from skimconv.core.cache import lazy
from skimconv.core.layout import byte_range
from skimconv.models.depthwise import is_depthwise, is_plain
from skimconv.models.weight_uses import needed_dense
from skimconv.nn import pruning
from skimconv.nn.arguments import applied_padding
from skimconv.nn.copying import set_class
from skimconv.nn.inspection import held_by, patched_on_class, patched_on_instance
from skimconv.nn.pruned import (
    PrunedConv,
    PrunedConvTranspose,
    PrunedLayer,
    PrunedLinear,
    PrunedSubmanifoldConv,
)
from skimconv.operands.pruned import PrunedWeight
from skimconv.ops.arguments import padding_pairs, per_axis

# The least share of zeros at which a layer is swapped. With one tap the dense layer is a plain
# product of matrices, and each input that the pruned kernel lays out serves fewer weights.
LEAST_ZEROS = 0.5
LEAST_ZEROS_WITH_ONE_TAP = 0.7

# A subclass may compute anything, so only these very classes are swapped.
_OURS: dict[type, type[PrunedLayer]] = {
    kind: ours
    for ours in (PrunedConv, PrunedConvTranspose, PrunedLinear, PrunedSubmanifoldConv)
    for kind in ours.dense_kinds
}
_OURS |= dict.fromkeys([layers.Conv1d, layers.Conv2d, layers.Conv3d, layers.Conv4d], PrunedConv)
_OURS |= dict.fromkeys([layers.ConvTranspose1d, layers.ConvTranspose2d], PrunedConvTranspose)
_OURS |= dict.fromkeys([layers.ConvTranspose3d, layers.ConvTranspose4d], PrunedConvTranspose)
_OURS |= dict.fromkeys([layers.SubmanifoldConv1d, layers.SubmanifoldConv2d], PrunedSubmanifoldConv)
_OURS |= dict.fromkeys([layers.SubmanifoldConv3d, layers.SubmanifoldConv4d], PrunedSubmanifoldConv)

# They hand their children's dense weights to a fused kernel, and do not call them.
_READ_WEIGHTS = nn.MultiheadAttention, nn.TransformerEncoderLayer


def pruned_kind(layer: nn.Module) -> type[PrunedLayer] | None:
    return _OURS.get(parametrize.type_before_parametrizations(layer))


class Swapper:
    """Swaps the layers of one model, given what the rest of it does with their weights."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    @lazy
    def _needed_dense(self) -> set[nn.Module]:
        return needed_dense(self._model)

    @lazy
    def _read_densely(self) -> set[nn.Module]:
        readers = (each for each in self._model.modules() if isinstance(each, _READ_WEIGHTS))
        return {child for reader in readers for child in reader.children()}

    @lazy
    def _extents(self) -> list[tuple[int, int]]:
        """One for each reference to a tensor, from anywhere in the model."""
        held: Iterator[Any] = held_by(self._model)
        tensors = (each for each in held if type(each) in (Tensor, nn.Parameter))
        return [byte_range(each) for each in tensors if is_plain(each) and not each.is_nested]

    def stand_in(self, layer: nn.Module) -> PrunedLayer | None:
        """A pruned layer without weights, if one can compute what `layer` does."""
        kind = pruned_kind(layer)
        if not kind or patched_on_class(layer) or patched_on_instance(layer, type(layer), kind):
            return None
        if layer in self._needed_dense:
            return None
        weight = pruning.current(layer, "weight")
        try:
            with torch.random.fork_rng(devices=[]):
                ours = kind.shaped_like(layer, "cpu", weight.dtype).to(weight.device)
            if not _pads_as_it_says(layer, weight.shape[2:]) or not _has_plain_bias(layer, ours):
                return None
        except (TypeError, ValueError):  # PyTorch takes some forms of a setting that we do not
            return None
        return ours.requires_grad_(pruning.is_trained(layer, "weight"))

    def stand_in_that_gains(self, layer: nn.Module) -> PrunedLayer | None:
        """With the weights of `layer`, if that is pruned enough."""
        if not pruned_kind(layer) or layer in self._read_densely or patched_on_class(layer):
            return None
        source = _plain_source(layer)
        if source is None or is_depthwise(layer) or (weight := _sparse_weight(layer)) is None:
            return None
        start, stop = byte_range(source)
        if sum(first < stop and start < last for first, last in self._extents) > 1:
            return None
        if ours := self.stand_in(layer):
            ours.set_weight(weight)
        return ours


def _plain_source(layer: nn.Module) -> nn.Parameter | None:
    """The one parameter behind the weight, unless its dense form is needed or cannot be read."""
    found = pruning.sources(layer, "weight")
    if len(found) != 1 or not is_plain(found[0]) or not found[0].data_ptr():
        return None
    if "weight" in vars(layer) and not pruning.pruning_hooks(layer, "weight"):
        return None
    has_hooks = private.gradient_hooks_of(found[0]) or private.accumulation_hooks_of(found[0])
    return None if has_hooks else found[0]


def _sparse_weight(layer: nn.Module) -> PrunedWeight | None:
    kept = mask = pruning.attached_mask(layer)
    if kept is None:
        if "weight" not in private.parameters_of(layer):  # computed, and not with a mask
            return None
        kept = pruning.current(layer, "weight")
        if not kept.any():  # initialised to zero, not pruned: it has yet to learn
            return None
    least = LEAST_ZEROS if math.prod(kept.shape[2:]) > 1 else LEAST_ZEROS_WITH_ONE_TAP
    # Rounded as `torch.nn.utils.prune` rounds its amount.
    if kept.numel() - int(kept.count_nonzero()) < round(least * kept.numel()):
        return None
    return pruning.kept_weight(layer, mask)


def _pads_as_it_says(layer: Any, kernel: Sequence[int]) -> bool:
    """Ours goes by `padding`, which PyTorch's may no longer do."""
    if not kernel or (applied := applied_padding(layer)) is layer.padding:
        return True
    ones, gaps = [1] * len(kernel), per_axis("dilation", layer.dilation, len(kernel), 1)
    if layer.padding == "same" and per_axis("stride", layer.stride, len(kernel), 1) != ones:
        return False
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]
    return bool(padding_pairs(layer.padding, ones, spans, ones) == applied)


def _has_plain_bias(layer: Any, ours: Any) -> bool:
    """`Linear` broadcasts a bias of any shape."""
    if parametrize.is_parametrized(layer, "bias") or layer.bias is None:
        return True
    return is_plain(layer.bias) and layer.bias.shape == ours.bias.shape


def swap_pruned(layer: nn.Module, ours: PrunedLayer) -> None:
    """Turn `layer` into `ours`. It keeps its bias, attributes, other hooks and references to it."""
    for source in pruning.sources(layer, "weight"):
        vars(ours.weight_values).update(vars(source))
    if parametrize.is_parametrized(layer, "weight"):
        del layer.get_submodule("parametrizations").weight
        if not parametrize.is_parametrized(layer):
            del layer.parametrizations
    else:
        for key in pruning.pruning_hooks(layer, "weight"):
            del private.forward_pre_hooks_of(layer)[key], layer.weight_orig, layer.weight_mask
        del layer.weight
    vars(layer).update(_own_attributes(ours) | vars(layer))  # a parent may read even a stale size
    others = private.parameters_of(layer)
    private.set_parameters(layer, {"weight_values": ours.weight_values, **others})
    set_class(layer, type(ours))


def _own_attributes(layer: nn.Module) -> dict[str, Any]:
    """The plain attributes beyond those of every module."""
    common = vars(nn.Module())
    return {name: value for name, value in vars(layer).items() if name not in common}


def check_pruned_state(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """As a hook before loading, it refuses a damaged layer before any other has been written."""
    for name, layer in model.named_modules(remove_duplicate=False):
        if name and isinstance(layer, PrunedLayer):
            layer.checked_state(state, f"{prefix}{name}.")
