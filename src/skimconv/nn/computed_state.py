"""Tensors that a `state_dict` holds only the ingredients of: pruned with a hook, or parametrized.

No key tells what a parametrization computes, so a state that is fresh from a model remembers its
layers, in the `_metadata` that PyTorch gives it. A saved one does not.
"""

import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from skimconv.core import private
from skimconv.nn import pruning
from skimconv.nn.pruned_state import VALUES, StateError

_ORIGINAL = re.compile(r"(|.*?\.)parametrizations\.([^.]+)\.original\d*(_orig)?")
_LAYER, _INHERITED = "skimconv_layer", "_is_older_than_convert"


class _Remembered:
    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    def __deepcopy__(self, memo: Any) -> "_Remembered":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # the file loads with `weights_only`, and without skimconv


def remember_layers(model: nn.Module, state: Any, prefix: str, *_: Any) -> None:
    """As a hook after `state_dict`. Pickled models name it."""
    metadata = private.metadata_of(state) or {}
    for name, layer in model.named_modules(prefix=prefix[:-1], remove_duplicate=False):
        is_computed = parametrize.is_parametrized(layer) or private.forward_pre_hooks_of(layer)
        if name in metadata and is_computed:
            metadata[name][_LAYER] = _Remembered(layer)


def mark_inherited(model: nn.Module) -> None:
    """Tells its parametrizations from those that are registered after it was converted."""
    for module in model.modules():
        if isinstance(module, parametrize.ParametrizationList):
            setattr(module, _INHERITED, True)


def is_masked(state: Mapping[str, Any], key: str) -> bool:
    """Saved with a hook of `torch.nn.utils.prune` attached."""
    parts = state.get(f"{key}_orig"), state.get(f"{key}_mask")
    return key not in state and all(isinstance(part, Tensor) for part in parts)


def evaluated(state: Mapping[str, Any], like: nn.Module | None) -> dict[str, Any]:
    """With each computed tensor in place of its ingredients, unless the plain model has those."""
    result, keep = dict(state), () if like is None else like.state_dict()
    for key in state:
        if key in result and key not in keep and (match := _ORIGINAL.fullmatch(key)):
            prefix, name = match[1], match[2]
            start, layer = f"{prefix}parametrizations.{name}.", _layer(state, prefix)
            names = [each.removeprefix(start) for each in state if each.startswith(start)]
            if like is not None or not _is_the_models_own(layer, name, names):
                parts = {each: result.pop(start + each) for each in names}
                result[prefix + name] = _parametrized(layer, prefix, name, parts)
    for key in sorted(result, key=len, reverse=True):  # an original may be pruned in its turn
        while key.endswith("_orig") and key not in keep and is_masked(result, key := key[:-5]):
            name = key.rpartition(".")[2]
            layer = _layer(state, key.removesuffix(name))
            hooks = pruning.pruning_hooks(layer, name).values() if layer is not None else ()
            if not all(map(pruning.only_multiplies, hooks)):
                raise StateError(f'cannot compute "{key}": its pruning hook does more than mask it')
            original, mask = result.pop(f"{key}_orig"), result.pop(f"{key}_mask")
            result[key] = original * mask.to(original.dtype)
    return result


def _is_the_models_own(layer: Any, name: str, parts: Iterable[str]) -> bool:
    """As weight norm is, which the unconverted and unpruned model has too."""
    if name == VALUES:
        return False
    if not parametrize.is_parametrized(layer, name):  # a saved state, of which only keys tell
        return not any("mask" in part for part in parts)
    chain = layer.parametrizations[name]
    return hasattr(chain, _INHERITED) and pruning.fixed_mask(chain) is None


def _layer(state: Mapping[str, Any], prefix: str) -> nn.Module | None:
    entry = (private.metadata_of(state) or {}).get(prefix[:-1], {}).get(_LAYER)
    return entry.layer if isinstance(entry, _Remembered) else None


@torch.no_grad()
def _parametrized(layer: Any, prefix: str, name: str, parts: dict[str, Any]) -> Any:
    if not parametrize.is_parametrized(layer, name):
        raise StateError(
            f'cannot compute "{prefix}{name}": it is parametrized, and this state does not tell '
            "how. Load it into the converted model and pass that model's state_dict() as it is; "
            "or, to leave the parametrization in place, pass the model that has it as like="
        )
    with pruning.evaluating(layer.parametrizations[name]) as chain:
        if missing := chain.state_dict().keys() - parts.keys():
            raise StateError(f'cannot compute "{prefix}{name}": {min(missing)} is missing')
        tensors = {key: part.clone() for key, part in parts.items() if isinstance(part, Tensor)}
        return torch.func.functional_call(chain, tensors, tie_weights=False)
