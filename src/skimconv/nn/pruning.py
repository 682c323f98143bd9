"""Reads layers that were pruned with PyTorch's hooks or parametrizations, and changes nothing."""

import contextlib
import copy
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from skimconv.core import private
from skimconv.nn.inspection import held_by
from skimconv.operands.pattern import Pattern
from skimconv.operands.pruned import PrunedWeight

# Beside views, and each with its in-place form.
_LINEAR = {"mul", "where", "masked_fill", "index_put", "index_fill", "tril", "triu", "clone"}
_LINEAR |= {"_to_copy", "_unsafe_view"}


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


class _NotAMaskError(Exception):
    pass


class _LinearOnly(private.DispatchMode):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.derived = {weight.untyped_storage()}

    def __torch_dispatch__(
        self, op: Any, types: Any, arguments: Sequence[Any] = (), named: Any = None
    ) -> Any:
        leaves = private.tree_leaves((arguments, named))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        constants = [each for each in tensors if each.untyped_storage() not in self.derived]
        if torch.Tag.nondeterministic_seeded in op.tags or any(c.requires_grad for c in constants):
            raise _NotAMaskError
        name, degree = op.overloadpacket.__name__.removesuffix("_"), len(tensors) - len(constants)
        result = op(*arguments, **named or {})
        if degree and not (name.endswith("_like") or name.startswith("new_")):
            if degree > 1 or not (op.is_view or name in _LINEAR):
                raise _NotAMaskError
            self.derived.update(each.untyped_storage() for each in private.tree_leaves(result))
        return result


def fixed_mask(chain: Any) -> Tensor | None:
    """The elements that a `ParametrizationList` keeps, if it does nothing else.

    It must multiply by one mask, whatever the weight, the mode or the call. Today's values cannot
    show that: a threshold or a dropout may give the same. So a copy runs while its operations are
    watched. They must be linear in the weight, draw no random number and change no state. What
    such a function does to a few probes then tells what it is.
    """
    try:
        with torch.inference_mode(False):
            return _probe(copy.deepcopy(chain))
    except Exception:  # noqa: BLE001 - whatever a probe raises, nothing has been shown
        return None


def _probe(chain: Any) -> Tensor:
    (weight,), own = chain.parameters(), set(chain.modules())
    opaque = Iterator, random.Random, np.random.Generator, np.random.RandomState
    for each in held_by(chain):  # state that cannot be watched
        if isinstance(each, opaque) or (isinstance(each, nn.Module) and each not in own):
            raise _NotAMaskError
    weight.requires_grad_().data = torch.ones_like(weight)
    kept = _watched_call(chain, weight) != 0
    generator = torch.Generator(weight.device)
    weight.data = torch.empty_like(weight).normal_(generator=generator)
    for training, with_gradients in itertools.product([False, True], repeat=2):
        with torch.set_grad_enabled(with_gradients):
            found = [_watched_call(chain.train(training), weight)]
        if with_gradients:  # a straight-through estimator trains what it masks
            found += torch.autograd.grad(found[0], weight, weight.detach())
        if not all(torch.equal(each, weight * kept) for each in found):
            raise _NotAMaskError
    return kept


def _watched_call(chain: nn.Module, weight: Tensor) -> Tensor:
    held, draws = list(held_by(chain)), generator_states()
    values = [(each, each.detach().clone()) for each in held if isinstance(each, Tensor)]
    with _LinearOnly(weight):
        result: Tensor = chain()
    if (
        (result.shape, result.dtype) != (weight.shape, weight.dtype)
        or [*map(id, held)] != [*map(id, held_by(chain))]
        or draws != generator_states()
        or not all(torch.equal(*pair) for pair in values)
    ):
        raise _NotAMaskError
    return result


def generator_states() -> tuple[Any, ...]:
    """Of Python and NumPy, whose draws PyTorch does not see."""
    _, keys, *position = np.random.get_state()  # noqa: NPY002
    return random.getstate(), bytes(keys), position  # type: ignore[arg-type]
