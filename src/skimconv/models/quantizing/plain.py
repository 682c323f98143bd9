"""A copy of a model in PyTorch's own layers and with plain weights, which torchao knows."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize, prune

from skimconv import nn as layers
from skimconv.core import private
from skimconv.models.depthwise import restore_depthwise
from skimconv.nn import pruning
from skimconv.nn.copying import independent_copy, set_class
from skimconv.nn.pruned import PrunedLayer
from skimconv.ops.arguments import padding_pairs

_MOST_AXES = 3  # of PyTorch's convolutions


def plain_copy(model: nn.Module) -> nn.Module:
    result = independent_copy(model, with_hooks=True)
    for layer in [*result.modules()]:
        _fix_weights(layer)
        restore_depthwise(layer)
        if isinstance(layer, PrunedLayer):
            _densify(layer)
        if _is_ours(layer, layers.Conv):
            set_class(layer, _Conv)
        elif _is_ours(layer, layers.ConvTranspose):
            set_class(layer, _ConvTranspose)
    return result


def _fix_weights(layer: nn.Module) -> None:
    """At the values that hooks and parametrizations would give them."""
    for key, hook in [*private.forward_pre_hooks_of(layer).items()]:
        if isinstance(hook, prune.BasePruningMethod):
            name = private.pruned_name_of(hook)
            fixed = nn.Parameter(pruning.current(layer, name).clone())
            del private.forward_pre_hooks_of(layer)[key]
            for each in name, f"{name}_orig", f"{name}_mask":
                delattr(layer, each)
            layer.register_parameter(name, fixed)
    if parametrize.is_parametrized(layer):
        for name, _ in [*layer.get_submodule("parametrizations").named_children()]:
            parametrize.remove_parametrizations(layer, name)


def _densify(layer: PrunedLayer) -> None:
    """In place, so that its hooks and all references to it stay."""
    if type(layer).__module__ == PrunedLayer.__module__:  # a subclass may compute anything
        dense = layer.to_dense()
        del layer.weight_values
        set_class(layer, type(dense))
        layer.register_parameter("weight", dense.get_parameter("weight"))


def _is_ours(layer: Any, kind: type) -> bool:
    is_ours = isinstance(layer, kind) and type(layer).__module__ == kind.__module__
    return is_ours and layer.ndim <= _MOST_AXES


def _pairs(layer: Any, sizes: Any) -> Any:
    spans = [(k - 1) * gap + 1 for k, gap in zip(layer.kernel_size, layer.dilation, strict=True)]
    return padding_pairs(layer.padding, sizes, spans, layer.stride)


class _Conv(layers.Conv):
    def forward(self, input: Any = None, *others: Any, **named: Any) -> Any:  # noqa: A002
        if others or named or not isinstance(input, Tensor):
            return super().forward(input, *others, **named)
        x, follows_size = input, self.padding == "same" and max(self.stride) > 1
        pairs = _pairs(self, x.shape[-self.ndim :] if follows_size else [1] * self.ndim)
        if self.padding_mode != "zeros" or any(one != other or one < 0 for one, other in pairs):
            mode = self.padding_mode.replace("zeros", "constant")
            x = F.pad(x, [each for pair in pairs[::-1] for each in pair], mode)
            pairs = [(0, 0)] * self.ndim
        settings = self.stride, [before for before, _ in pairs], self.dilation, self.groups
        return getattr(torch, f"conv{self.ndim}d")(x, self.weight, self.bias, *settings)


class _ConvTranspose(layers.ConvTranspose):
    def forward(self, input: Any = None, *others: Any, **named: Any) -> Any:  # noqa: A002
        is_usual = all(type(each) is int and each >= 0 for each in self.padding)
        if others or named or not (is_usual and isinstance(input, Tensor)):
            return super().forward(input, *others, **named)
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        function = getattr(torch, f"conv_transpose{self.ndim}d")
        return function(input, self.weight, self.bias, *settings)
