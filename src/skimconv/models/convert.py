"""`convert`, and the way back to dense weights."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

from skimconv.core import private
from skimconv.models import pruned
from skimconv.models.depthwise import swap_depthwise
from skimconv.nn import computed_state, pruned_state, pruning
from skimconv.nn.copying import M, independent_copy
from skimconv.nn.pruned_state import StateError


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
    result = _copy(model)
    with torch.inference_mode(False):
        swapper, stand_ins = pruned.Swapper(result), {}
        for prefix, layer in _prefixed(result):
            with _naming(prefix, layer):
                if state_dict is None:
                    stand_ins[layer] = swapper.stand_in_that_gains(layer)
                elif pruned.pruned_kind(layer) and pruned_state.holds_pruned(state_dict, prefix):
                    stand_ins[layer] = swapper.stand_in(layer)
        for prefix, layer in _prefixed(result):
            with _naming(prefix, layer):
                if ours := stand_ins.get(layer):
                    pruned.swap_pruned(layer, ours)
                else:
                    swap_depthwise(layer)
        if state_dict is not None:
            _load(result, state_dict)
    if any(stand_ins.values()):
        result.register_load_state_dict_pre_hook(pruned.check_pruned_state)  # type: ignore[no-untyped-call]
    computed_state.mark_inherited(result)
    takes_hooks = not isinstance(result, torch.jit.ScriptModule)
    hook = computed_state.remember_layers
    if takes_hooks and hook not in private.state_dict_hooks_of(result).values():
        result.register_state_dict_post_hook(hook)  # type: ignore[no-untyped-call]
    return result


def dense_state_dict(
    state_dict: Mapping[str, Any], *, like: nn.Module | None = None
) -> dict[str, Any]:
    """The state of a converted model as the unconverted, unpruned model loads it.

    Args:
        state_dict: Its pruned tensors become plain ones, and so do those that were parametrized
            after `convert`. The model's own parametrizations, such as weight norm, keep their keys.
        like: The model that will load it. Then exactly what that one parametrizes or prunes stays.
    """
    _check_is_state(state_dict)
    if not isinstance(like, nn.Module | None):
        raise TypeError(f"like is a {type(like).__name__}, but must be a torch.nn.Module")
    dense = computed_state.evaluated(state_dict, like)
    for key in state_dict:
        prefix = key[: key.rfind(".") + 1]
        if key.removeprefix(prefix) == pruned_state.VERSION:
            _densify(dense, prefix)
    return dense


def _densify(state: dict[str, Any], prefix: str) -> None:
    weight = pruned_state.decode(state, prefix)
    for name in pruned_state.PATTERN_KEYS:
        del state[prefix + name]
    values = state.pop(prefix + pruned_state.VALUES)
    state[prefix + "weight"] = weight.to(values.device).to_dense()


def _check_is_state(state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state_dict is a {type(state).__name__}, but must map names to tensors")


def _prefixed(model: nn.Module, once: bool = True) -> list[tuple[str, nn.Module]]:
    named = model.named_modules(remove_duplicate=once)
    return [(f"{name}." if name else "", module) for name, module in named]


@contextlib.contextmanager
def _naming(prefix: str, layer: nn.Module) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        name = f'layer "{prefix[:-1]}"' if prefix else "the model"
        kind = TypeError if isinstance(error, TypeError) else StateError
        raise kind(f"cannot convert {name}, a {type(layer).__name__}: {error}") from error


def _copy(model: M) -> M:
    try:
        return independent_copy(model)
    except Exception:
        for prefix, layer in reversed(_prefixed(model)):  # children before their parents
            with _naming(prefix, layer):
                independent_copy(layer)
        raise


def _load(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Pruning hooks come back, and a pruned weight is densified for a layer that had to stay."""
    state = OrderedDict(saved)
    private.copy_metadata(saved, state)
    for prefix, layer in _prefixed(model, once=False):
        if pruned.pruned_kind(layer) and pruned_state.holds_pruned(state, prefix):
            _densify(state, prefix)
    masked = [
        (module, name)
        for prefix, module in _prefixed(model)
        for name in private.parameters_of(module)
        if computed_state.is_masked(state, prefix + name)
    ]
    for module, name in masked:
        prune.identity(module, name)
    model.load_state_dict(state)
    for module, name in masked:  # a parent may read it without calling the module
        setattr(module, name, pruning.current(module, name))
