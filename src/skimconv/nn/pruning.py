"""Reads layers that were pruned with PyTorch's hooks or parametrizations, and changes nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from skimconv.core import private
from skimconv.nn.masks import fixed_mask
from skimconv.operands.pattern import Pattern
from skimconv.operands.pruned import PrunedWeight


def pruning_hooks(layer: nn.Module, name: str) -> dict[int, Any]:
    """By their keys among the layer's forward pre-hooks."""
    return {
        key: hook
        for key, hook in private.forward_pre_hooks_of(layer).items()
        if isinstance(hook, prune.BasePruningMethod) and private.pruned_name_of(hook) == name
    }


def only_multiplies(hook: object) -> bool:
    """A pruning hook that applies its mask as PyTorch wrote it. A subclass may do otherwise."""
    methods = (getattr(hook, name, None) for name in ("__call__", "apply_mask"))
    return isinstance(hook, prune.BasePruningMethod) and all(
        getattr(method, "__globals__", None) is vars(prune) for method in methods
    )


def sources(layer: nn.Module, name: str) -> list[nn.Parameter]:
    """The parameters from which the tensor `name` is computed, where that is known."""
    if parametrize.is_parametrized(layer, name):
        return list(_chain(layer, name).parameters())
    found = private.parameters_of(layer).get(f"{name}_orig" if pruning_hooks(layer, name) else name)
    return [] if found is None else [found]


def is_trained(layer: nn.Module, name: str) -> bool:
    return any(each.requires_grad for each in sources(layer, name))


@torch.no_grad()
def current(layer: nn.Module, name: str) -> Tensor:
    """What the next call would use. The attribute that a hook sets is that of the last call."""
    if parametrize.is_parametrized(layer, name):
        with evaluating(_chain(layer, name)) as chain:
            found = chain()
    elif hooks := pruning_hooks(layer, name):
        found = hooks.popitem()[1].apply_mask(layer)
    elif name in vars(layer):
        raise ValueError(
            f"layer's {name} is set by a hook and may be out of date, but must be a parameter, "
            "pruned or parametrized: remove that hook first"
        )
    else:
        found = getattr(layer, name)
    return Tensor.detach(found)


def attached_mask(layer: nn.Module) -> Tensor | None:
    """The elements kept, if a hook or parametrization only multiplies by fixed zeros and ones."""
    if hooks := pruning_hooks(layer, "weight"):
        mask = layer.weight_mask
        assert isinstance(mask, Tensor)
        is_fixed = all(map(only_multiplies, hooks.values())) and not mask.requires_grad
        if is_fixed and ((mask == 0) | (mask == 1)).all():
            return (mask != 0).expand_as(current(layer, "weight"))
    elif parametrize.is_parametrized(layer, "weight"):
        return fixed_mask(_chain(layer, "weight"))
    return None


def has_bias(layer: nn.Module) -> bool:
    """Without running a parametrization, which may have state."""
    return parametrize.is_parametrized(layer, "bias") or layer.bias is not None


def kept_weight(layer: nn.Module, mask: Tensor | None) -> PrunedWeight:
    """The elements that `mask` keeps, even those that are 0 just now; or else the non-zeros."""
    weight = current(layer, "weight")
    if mask is None:
        return PrunedWeight.from_dense(weight)
    pattern = Pattern.of_nonzeros(mask)
    return PrunedWeight(pattern, weight.take(pattern.positions))


def _chain(layer: nn.Module, name: str) -> Any:
    return layer.get_submodule(f"parametrizations.{name}")


@contextlib.contextmanager
def evaluating(chain: Any) -> Iterator[Any]:
    """In training mode a parametrization may update its state or draw random numbers."""
    flags = {module: module.training for module in chain.modules()}
    try:
        yield chain.eval()
    finally:
        for module, training in flags.items():
            module.training = training
