"""Copies a model that is in the middle of its life: pruned, parametrized, tied or hooked."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

M = TypeVar("M", bound=nn.Module)


class _DetachResults(TorchFunctionMode):
    """`deepcopy` refuses results of autograd, such as the `weight` that a pruning hook leaves."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        arguments: Sequence[Any] = (),
        named: dict[str, Any] | None = None,
    ) -> Any:
        if function is Tensor.__deepcopy__ and not arguments[0].is_leaf:
            return arguments[0].detach().clone()
        return function(*arguments, **named or {})


def independent_copy(model: M) -> M:
    """As `copy.deepcopy`, but parameters also keep their hooks, attributes and shared memory."""
    memo: dict[int, Any] = {}
    plain = [each for each in model.parameters() if type(each) is nn.Parameter]
    with torch.inference_mode(False), _DetachResults():
        for old in plain:
            memo[id(old)] = nn.Parameter(copy.deepcopy(old.data, memo), old.requires_grad)
        result = copy.deepcopy(model, memo)
        for old in plain:
            vars(memo[id(old)]).update(copy.deepcopy(vars(old), memo))
            _copy_hooks(old, memo[id(old)])
    # PyTorch edits a parametrized module's class, so a copy must not share it with the original.
    for module in result.modules():
        if parametrize.is_parametrized(module):
            set_class(module, parametrize.type_before_parametrizations(module))
    return result


def _copy_hooks(old: Any, new: Any) -> None:
    new.requires_grad_(old.is_floating_point() or old.is_complex())  # a frozen one may have hooks
    for hook in (old._backward_hooks or {}).values():
        new.register_hook(hook)
    for hook in (old._post_accumulate_grad_hooks or {}).values():
        new.register_post_accumulate_grad_hook(hook)
    new.requires_grad_(old.requires_grad)


def set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Make `module` a `kind`. Its hooks, its parametrizations and all references to it stay."""
    module.__class__ = kind
    if parametrize.is_parametrized(module):
        parametrize._inject_new_class(module)
        for name in module.get_submodule("parametrizations")._modules:
            parametrize._inject_property(module, name)
