"""`convert`, and the way back to dense weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from skimconv.models import pruned
from skimconv.models.copying import M, independent_copy
from skimconv.models.depthwise import is_depthwise, swap_depthwise
from skimconv.nn import pruned_state, pruning
from skimconv.nn.pruned_layer import PrunedLayer


def convert(model: M, *, state_dict: Mapping[str, Any] | None = None) -> M:
    """A trainable copy of `model` whose depthwise and pruned layers run on skimconv.

    Args:
        model: Never changed. Layers too lightly pruned to gain stay dense in the copy.
        state_dict: That of a converted model, to be loaded into the copy. It then decides which
            layers are pruned, so `model` may be freshly built.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    if state_dict is not None:
        _check_is_state(state_dict)
    result = independent_copy(model)
    with torch.inference_mode(False):
        if state_dict is None:
            chosen = list(pruned.layers_that_gain(result))
        else:
            chosen = _layers_saved_pruned(result, state_dict)
        for layer in chosen:
            kind = pruned.pruned_kind(layer)
            assert kind is not None
            pruned.swap_pruned(layer, _pruned_like(kind, layer, empty=state_dict is not None))
        for layer in filter(is_depthwise, result.modules()):
            swap_depthwise(layer)
        if state_dict is not None:
            _load(result, state_dict)
    if chosen:
        result.register_load_state_dict_pre_hook(pruned.check_pruned_state)  # type: ignore[no-untyped-call]
    return result


def dense_state_dict(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The state of a converted model as the unconverted, unpruned model loads it."""
    _check_is_state(state_dict)
    dense = dict(state_dict)
    for key in state_dict:
        prefix = key[: key.rfind(".") + 1]
        if key.removeprefix(prefix) == pruned_state.VERSION:
            weight = pruned_state.decode(state_dict, prefix)
            for name in pruned_state.PATTERN_KEYS:
                del dense[prefix + name]
            values = dense.pop(prefix + pruned_state.VALUES)
            dense[prefix + "weight"] = weight.to(values.device).to_dense()
        elif _is_masked(dense, name := key.removesuffix("_orig")):
            original, mask = dense.pop(f"{name}_orig"), dense.pop(f"{name}_mask")
            dense[name] = original * mask.to(original.dtype)
    return dense


def _check_is_state(state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state_dict is a {type(state).__name__}, but must map names to tensors")


def _is_masked(state: Mapping[str, Any], key: str) -> bool:
    """Saved with a hook of `torch.nn.utils.prune` attached."""
    parts = state.get(f"{key}_orig"), state.get(f"{key}_mask")
    return key not in state and all(isinstance(part, Tensor) for part in parts)


def _prefixed(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(f"{name}." if name else "", module) for name, module in model.named_modules()]


def _layers_saved_pruned(model: nn.Module, state: Mapping[str, Any]) -> list[nn.Module]:
    return [
        layer
        for prefix, layer in _prefixed(model)
        if pruned.pruned_kind(layer) and pruned_state.holds_pruned(state, prefix)
    ]


def _pruned_like(kind: type[PrunedLayer], layer: nn.Module, empty: bool) -> PrunedLayer:
    if not empty:
        return kind.from_dense(layer)
    weight = pruning.current(layer, "weight")
    trained = pruning.is_trained(layer, "weight")
    return kind.shaped_like(layer, weight.device, weight.dtype).requires_grad_(trained)


def _load(model: nn.Module, state: Mapping[str, Any]) -> None:
    """What stayed dense with a pruning hook attached gets that hook back."""
    masked = [
        (module, name)
        for prefix, module in _prefixed(model)
        for name in module._parameters
        if _is_masked(state, prefix + name)
    ]
    for module, name in masked:
        prune.identity(module, name)
    model.load_state_dict(state)
    for module, name in masked:  # a parent may read it without calling the module
        setattr(module, name, pruning.current(module, name))
