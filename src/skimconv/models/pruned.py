"""Finds the layers of a model that gain from a pruned weight, and swaps them in place."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from skimconv import nn as layers
from skimconv.models.copying import set_class
from skimconv.models.depthwise import is_depthwise
from skimconv.nn import pruning
from skimconv.nn.pruned import PrunedConv, PrunedConvTranspose, PrunedLinear
from skimconv.nn.pruned_layer import PrunedLayer, own_attributes
from skimconv.ops.checks import FLOAT_DTYPES

# The least share of zeros at which a layer is swapped. With one tap the dense layer is a plain
# product of matrices, and each input that the pruned kernel lays out serves fewer weights.
LEAST_ZEROS = 0.5
LEAST_ZEROS_WITH_ONE_TAP = 0.7

# A subclass may compute anything, so only these very classes are swapped.
_OURS: dict[type, type[PrunedLayer]] = {
    kind: ours
    for ours in (PrunedConv, PrunedConvTranspose, PrunedLinear)
    for kind in ours.dense_kinds
}
_OURS |= dict.fromkeys([layers.Conv1d, layers.Conv2d, layers.Conv3d, layers.Conv4d], PrunedConv)
_OURS |= dict.fromkeys([layers.ConvTranspose1d, layers.ConvTranspose2d], PrunedConvTranspose)
_OURS |= dict.fromkeys([layers.ConvTranspose3d, layers.ConvTranspose4d], PrunedConvTranspose)

# They hand their children's dense weights to a fused kernel, and do not call them.
_READ_WEIGHTS = nn.MultiheadAttention, nn.TransformerEncoderLayer


def pruned_kind(layer: nn.Module) -> type[PrunedLayer] | None:
    return _OURS.get(parametrize.type_before_parametrizations(layer))


def layers_that_gain(model: nn.Module) -> Iterator[nn.Module]:
    modules = list(model.modules())
    read = {id(child) for m in modules if isinstance(m, _READ_WEIGHTS) for child in m.children()}
    owners = Counter(
        _address(tensor)
        for module in modules
        for tensor in itertools.chain(module._parameters.values(), module._buffers.values())
    )
    for layer in modules:
        if pruned_kind(layer) and id(layer) not in read and "forward" not in vars(layer):
            source = _plain_source(layer)
            is_own = source is not None and owners[_address(source)] == 1
            if is_own and not is_depthwise(layer) and _is_sparse_enough(layer):
                yield layer


def _address(tensor: Tensor | None) -> int | None:
    if type(tensor) in (Tensor, nn.Parameter) and tensor is not None:
        return tensor.data_ptr() if tensor.layout == torch.strided else None
    return None


def _plain_source(layer: nn.Module) -> nn.Parameter | None:
    """The one parameter behind the weight, unless its dense form is needed or cannot be read."""
    found = pruning.sources(layer, "weight")
    if len(found) != 1 or not _address(found[0]) or found[0].dtype not in FLOAT_DTYPES:
        return None
    has_hooks = found[0]._backward_hooks or found[0]._post_accumulate_grad_hooks
    return None if has_hooks else found[0]


def _is_sparse_enough(layer: nn.Module) -> bool:
    kept = pruning.attached_mask(layer)
    if kept is None:
        if parametrize.is_parametrized(layer, "weight"):
            return False
        kept = pruning.current(layer, "weight")
        if not kept.any():  # initialised to zero, not pruned: it has yet to learn
            return False
    least = LEAST_ZEROS if math.prod(kept.shape[2:]) > 1 else LEAST_ZEROS_WITH_ONE_TAP
    # Rounded as `torch.nn.utils.prune` rounds its amount.
    return kept.numel() - int(kept.count_nonzero()) >= round(least * kept.numel())


def swap_pruned(layer: nn.Module, ours: PrunedLayer) -> None:
    """Turn `layer` into `ours`. It keeps its bias, its other hooks and all references to it."""
    for source in pruning.sources(layer, "weight"):
        vars(ours.weight_values).update(vars(source))
    if parametrize.is_parametrized(layer, "weight"):
        del layer.get_submodule("parametrizations")._modules["weight"]
        if not parametrize.is_parametrized(layer):
            del layer.parametrizations
    else:
        for key in pruning.pruning_hooks(layer, "weight"):
            del layer._forward_pre_hooks[key], layer.weight_orig, layer.weight_mask
        del layer.weight
    vars(layer).update(own_attributes(ours))
    layer._parameters = {"weight_values": ours.weight_values, **layer._parameters}
    set_class(layer, type(ours))


def check_pruned_state(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """As a hook before loading, it refuses a damaged layer before any other has been written."""
    for name, layer in model.named_modules(remove_duplicate=False):
        if name and isinstance(layer, PrunedLayer):
            layer.checked_state(state, f"{prefix}{name}.")
