"""Layers that store, multiply by and train only the weights that pruning has left.

A new one has no weights. They come from `from_dense`, `set_weight` or `load_state_dict`.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.types import Device

from skimconv.core import private
from skimconv.core.checks import check_strided
from skimconv.nn import computed_state, pruned_state, pruning
from skimconv.nn.arguments import applied_padding
from skimconv.nn.conv import Conv, ConvTranspose, _Convolution, _Transposed
from skimconv.nn.pruned_state import VALUES, StateError
from skimconv.nn.submanifold import SubmanifoldConv
from skimconv.operands.pattern import Pattern
from skimconv.operands.pruned import PrunedWeight
from skimconv.operands.sparse import Map, SparseTensor
from skimconv.ops.arguments import integer
from skimconv.ops.conv import conv

L = TypeVar("L", bound="PrunedLayer")


class PrunedLayer(nn.Module):
    """A pattern, its values as a parameter, and how both are saved.

    The values are in row-major order. The pattern stays on the CPU, whatever their device.
    """

    dense_kinds: ClassVar[tuple[type[nn.Module], ...]]  # `to_dense` gives the first
    _added_axes: ClassVar[tuple[int, ...]] = ()  # make the weight that of a convolution
    weight_values: nn.Parameter
    bias: nn.Parameter | None
    _pattern: Pattern
    _moved: Pattern | None  # the pattern on the values' device, unless that is the CPU

    @classmethod
    def shaped_like(cls: type[L], layer: Any, device: Device, dtype: torch.dtype) -> L:
        """A new layer, without weights, that has the settings of `layer`."""
        raise NotImplementedError

    def _new_dense(self) -> nn.Module:
        """A dense layer with these settings, on the meta device."""
        raise NotImplementedError

    def _start_empty(
        self, shape: tuple[int, ...], biases: int | None, device: Device, dtype: torch.dtype | None
    ) -> None:
        self._dense_shape = shape
        self._set_positions(torch.empty(0, dtype=torch.int64, device="cpu"))
        values = torch.empty(0, dtype=dtype, device=device)
        self.weight_values = nn.Parameter(values)
        bias = None if biases is None else nn.Parameter(values.new_empty(biases))
        self.register_parameter("bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Uniform within 1 / sqrt(fan-in), as in the dense layer. The pattern stays."""
        fan_in = math.prod(self._dense_shape[1:])
        bound = 1 / math.sqrt(fan_in) if fan_in else 0
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    @classmethod
    def from_dense(cls: type[L], layer: nn.Module) -> L:
        """A copy of the settings, bias and unpruned weights of `layer`, but not of its hooks."""
        if isinstance(layer, PrunedLayer) or not isinstance(layer, cls.dense_kinds):
            names = " or ".join(kind.__name__ for kind in cls.dense_kinds)
            raise TypeError(f"layer is a {type(layer).__name__}, but must be a dense {names}")
        weight = pruning.kept_weight(layer, pruning.attached_mask(layer))
        with torch.random.fork_rng(devices=[]):  # initial values that are about to be replaced
            result = cls.shaped_like(layer, "cpu", weight.dtype).to(weight.device)
        result.set_weight(weight)
        result.weight_values.requires_grad_(pruning.is_trained(layer, "weight"))
        if result.bias is not None:
            bias = pruning.current(layer, "bias").clone()
            result.bias = nn.Parameter(bias, pruning.is_trained(layer, "bias"))
        return result.train(layer.training)

    def to_dense(self) -> nn.Module:
        """A dense layer with copies of these weights, and zeros outside the pattern."""
        dense = self._new_dense()
        self._refresh_values()
        weight = self.weight.detach()
        is_trained = any(each.requires_grad for each in self._behind_values().values())
        dense.weight = nn.Parameter(weight, is_trained)
        if self.bias is not None:
            bias = pruning.current(self, "bias").clone()
            dense.bias = nn.Parameter(bias, pruning.is_trained(self, "bias"))
        return dense.train(self.training)

    @property
    def pruned_weight(self) -> PrunedWeight:
        """The operand of this layer's convolution. Its `values` are `weight_values` itself."""
        values = self.weight_values
        if values.is_cpu:
            return PrunedWeight(self._pattern, values)
        if self._moved is None or self._moved.positions.device != values.device:
            self._moved = self._pattern.to(values.device)
        return PrunedWeight(self._moved, values)

    @property
    def weight(self) -> Tensor:
        """A fresh dense tensor, for code that reads it. Gradients flow back, but edits do not."""
        return self.pruned_weight.to_dense().view(self._dense_shape)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise StateError(
                f"the weight of a {type(self).__name__} cannot be assigned: use set_weight(), or "
                "work on to_dense()"
            )
        # `functional_call` sets every entry of a state as an attribute, and loads no pattern.
        if name == pruned_state.CHECKSUM and int(value) != int(self._encoded_pattern()[name]):
            raise StateError(f"{name} is that of another pattern, which needs load_state_dict()")
        super().__setattr__(name, value)

    def set_weight(self, weight: PrunedWeight) -> None:
        """Take the pattern and a copy of the values. `weight_values` remains the same object."""
        if not isinstance(weight, PrunedWeight):
            raise TypeError(f"weight is a {type(weight).__name__}, but must be a PrunedWeight")
        if weight.shape not in (self._dense_shape, self._pattern.shape):
            raise ValueError(
                f"weight has shape {list(weight.shape)}, but must have {list(self._dense_shape)}"
            )
        if VALUES not in private.parameters_of(self):
            raise ValueError(
                f"{VALUES} is pruned or parametrized, but must be a parameter to be set"
            )
        positions, order = weight.pattern.positions.sort()
        values = weight.values.detach()[order]
        self._set_pattern(positions.cpu())
        with torch.no_grad():
            self.weight_values.copy_(values)

    def _set_positions(self, positions: Tensor) -> None:
        self._pattern = Pattern(self._dense_shape + self._added_axes, positions)
        self._moved = None

    def _behind_values(self) -> dict[str, Tensor]:
        """By their keys: the values, or what a hook or a parametrization computes them from."""
        named = itertools.chain(self.named_parameters(), self.named_buffers())
        starts = f"{VALUES}_", f"parametrizations.{VALUES}."
        return {name: each for name, each in named if name == VALUES or name.startswith(starts)}

    def _refresh_values(self) -> None:
        """A pruning hook would do so only at the next call."""
        for hook in pruning.pruning_hooks(self, VALUES).values():
            self.weight_values = hook.apply_mask(self)

    def _set_pattern(self, positions: Tensor) -> None:
        """Resize parameters in place, so that an optimiser that holds them goes on working."""
        if torch.equal(positions, self._pattern.positions):
            return
        for values in self._behind_values().values():
            if values.shape == (self._pattern.nnz,):
                with torch.inference_mode(values.is_inference()):
                    resized, values.grad = values.new_empty(len(positions)), None
                    # Autograd remembers a parameter's shape until its dtype changes.
                    values.data = resized.new_empty(0, dtype=torch.complex64)
                    values.data = resized
        self._set_positions(positions)

    def checked_state(
        self, state: Mapping[str, Any], prefix: str
    ) -> tuple[Pattern, Tensor | None] | None:
        """This layer's pattern in `state`, if any, and plain values. Raises if they cannot load."""
        is_pruned = pruned_state.holds_pruned(state, prefix)
        if not is_pruned and prefix + "weight" not in state:
            return None
        if VALUES not in private.parameters_of(self):
            pattern, values = self._checked_ingredients(state, prefix), None
        elif is_pruned:
            weight = pruned_state.decode(state, prefix)
            pattern, values = weight.pattern, weight.values
        else:
            with pruned_state.naming(prefix):
                weight = PrunedWeight.from_dense(state[prefix + "weight"])
            pattern, values = weight.pattern, weight.values.detach()
        _check_shape(f"{prefix}weight", pattern, self._dense_shape)
        bias = private.parameters_of(self).get("bias")
        if bias is not None and prefix + "bias" in state:
            _check_shape(f"{prefix}bias", state[prefix + "bias"], bias.shape)
        return pattern, values

    def _checked_ingredients(self, state: Mapping[str, Any], prefix: str) -> Pattern:
        """Computed values follow another pattern only if all that they come from is replaced."""
        pattern, behind = pruned_state.decode_pattern(state, prefix), self._behind_values()
        is_same = torch.equal(pattern.positions, self._pattern.positions)
        for name, old in behind.items():
            if prefix + name in state:
                wanted = (pattern.nnz,) if old.shape == (self._pattern.nnz,) else old.shape
                _check_shape(prefix + name, state[prefix + name], wanted)
            elif not is_same:
                raise StateError(
                    f'cannot load "{prefix}weight": it has another pattern, and {name} is missing'
                )
        return pattern

    def _receive_pattern(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        if (found := self.checked_state(state, prefix)) is None:
            return
        pattern, values = found
        self._set_pattern(pattern.positions.cpu())
        is_pruned = pruned_state.holds_pruned(state, prefix)
        for name in pruned_state.PATTERN_KEYS if is_pruned else ["weight"]:
            del state[prefix + name]
        if values is not None:
            state.setdefault(prefix + VALUES, values)

    def _load_from_state_dict(self, *arguments: Any, **named: Any) -> None:
        # As the last hook: after the user's, which may rename keys, and before any value is copied.
        with self.register_load_state_dict_pre_hook(PrunedLayer._receive_pattern):  # type: ignore[no-untyped-call]
            super()._load_from_state_dict(*arguments, **named)
        self._refresh_values()

    def _encoded_pattern(self) -> dict[str, Tensor]:
        return pruned_state.encode_pattern(self._dense_shape, self._pattern.positions)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: each for name, each in self._encoded_pattern().items()})
        computed_state.remember_layers(self, destination, prefix)

    def extra_repr(self) -> str:
        return f"nnz={self._pattern.nnz}"


def _check_shape(key: str, found: object, wanted: tuple[int, ...]) -> None:
    if (shape := tuple(getattr(found, "shape", ()))) != tuple(wanted):
        raise StateError(
            f'cannot load "{key}": it has shape {list(shape)}, but this layer needs {list(wanted)}'
        )


def _weight_shape(layer: nn.Module) -> tuple[int, ...]:
    """It gives the sizes. Surgery leaves the attributes for them stale, and no call reads those."""
    if isinstance(layer, PrunedLayer):
        return layer._dense_shape
    return tuple(pruning.current(layer, "weight").shape)


def _arguments(layer: Any, transposed: bool) -> dict[str, Any]:
    """Those that would build a convolution like `layer`, which may be PyTorch's."""
    outer, inner, *kernel_size = _weight_shape(layer)
    found = {
        name: getattr(layer, name) for name in ("stride", "dilation", "groups", "padding_mode")
    }
    channels = inner * layer.groups, outer
    found["in_channels"], found["out_channels"] = channels[::-1] if transposed else channels
    if transposed:
        found["output_padding"] = layer.output_padding
    padding, bias = applied_padding(layer), pruning.has_bias(layer)
    return found | {"kernel_size": kernel_size, "padding": padding, "bias": bias}


class _PrunedConvolution(PrunedLayer, _Convolution):  # type: ignore[misc]
    def _create_parameters(
        self, shape: tuple[int, ...], bias: bool, device: Device, dtype: torch.dtype | None
    ) -> None:
        self._start_empty(shape, self.out_channels if bias else None, device, dtype)

    @classmethod
    def shaped_like(cls, layer: Any, device: Device, dtype: torch.dtype) -> "_PrunedConvolution":
        return cls(**_arguments(layer, cls.transposed), device=device, dtype=dtype)

    def _new_dense(self) -> nn.Module:
        return self.dense_kinds[0](**_arguments(self, self.transposed), device="meta")

    def _operand(self) -> PrunedWeight:
        return self.pruned_weight

    def extra_repr(self) -> str:
        return f"{_Convolution.extra_repr(self)}, {super().extra_repr()}"


class PrunedConv(_PrunedConvolution, Conv):  # type: ignore[misc]
    """`Conv` with a `PrunedWeight`."""

    dense_kinds = Conv, nn.Conv1d, nn.Conv2d, nn.Conv3d


@ConvTranspose.register
class PrunedConvTranspose(_PrunedConvolution, _Transposed):  # type: ignore[misc]
    """`ConvTranspose` with a `PrunedWeight`."""

    dense_kinds = ConvTranspose, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


class PrunedSubmanifoldConv(_PrunedConvolution, SubmanifoldConv):  # type: ignore[misc]
    """`SubmanifoldConv` with a `PrunedWeight`."""

    dense_kinds = (SubmanifoldConv,)


class PrunedLinear(PrunedLayer):
    """`torch.nn.Linear` with a `PrunedWeight`: a convolution of one tap along its input's rows."""

    dense_kinds = (nn.Linear,)
    _added_axes = (1,)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = inputs = integer("in_features", in_features, 0)
        self.out_features = outputs = integer("out_features", out_features, 0)
        self._start_empty((outputs, inputs), outputs if bias else None, device, dtype)

    @classmethod
    def shaped_like(cls, layer: Any, device: Device, dtype: torch.dtype) -> "PrunedLinear":
        outputs, inputs = _weight_shape(layer)
        return cls(inputs, outputs, pruning.has_bias(layer), device, dtype)

    def _new_dense(self) -> nn.Linear:
        outputs, inputs = self._dense_shape
        return nn.Linear(inputs, outputs, pruning.has_bias(self), "meta")

    def forward(self, input: Map) -> Map:  # noqa: A002
        """`[*, in_features]` to `[*, out_features]`."""
        if isinstance(input, SparseTensor):
            return input.with_features(self.forward(input.features))
        check_strided("input", input)
        shape, (outputs, inputs) = input.shape, self._dense_shape
        if shape[-1:] != (inputs,):
            raise ValueError(f"input has shape {list(shape)}, but must end in {inputs}")
        rows = shape[:-1].numel()
        lines = (1, rows) if rows else (0, 1)  # a batch may be empty, but a line may not
        y = conv(input.reshape(*lines, inputs).mT, self.pruned_weight, self.bias)
        return y.mT.contiguous().view(*shape[:-1], outputs)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {super().extra_repr()}"
