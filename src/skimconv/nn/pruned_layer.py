"""What pruned layers share: a pattern, its values as a parameter, and how both are saved."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.types import Device

from skimconv.nn import pruned_state, pruning
from skimconv.nn.pruned_state import StateError
from skimconv.operands.pattern import Pattern
from skimconv.operands.pruned import PrunedWeight

L = TypeVar("L", bound="PrunedLayer")


class PrunedLayer(nn.Module):
    """The values are in row-major order. The pattern stays on the CPU, whatever their device."""

    dense_kinds: ClassVar[tuple[type[nn.Module], ...]]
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

    def _start_empty(self, dense: Any, device: Device) -> None:
        """`dense` has checked the arguments on the meta device, where a huge kernel is free."""
        nn.Module.__init__(self)
        vars(self).update(own_attributes(dense))
        self._dense_shape = tuple(dense.weight.shape)
        self._set_positions(torch.empty(0, dtype=torch.int64, device="cpu"))
        values = torch.empty(0, dtype=dense.weight.dtype, device=device)
        self.weight_values = nn.Parameter(values)
        bias = None if dense.bias is None else nn.Parameter(values.new_empty(dense.bias.shape))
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
        weight = pruning.kept_weight(layer)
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
        dense.weight = nn.Parameter(self.weight.detach(), self.weight_values.requires_grad)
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

    def set_weight(self, weight: PrunedWeight) -> None:
        """Take the pattern and a copy of the values. `weight_values` remains the same object."""
        if not isinstance(weight, PrunedWeight):
            raise TypeError(f"weight is a {type(weight).__name__}, but must be a PrunedWeight")
        if weight.shape not in (self._dense_shape, self._pattern.shape):
            raise ValueError(
                f"weight has shape {list(weight.shape)}, but must have {list(self._dense_shape)}"
            )
        positions, order = weight.pattern.positions.sort()
        values = weight.values.detach()[order]
        self._set_pattern(positions.cpu())
        with torch.no_grad():
            self.weight_values.copy_(values)

    def _set_positions(self, positions: Tensor) -> None:
        self._pattern = Pattern(self._dense_shape + self._added_axes, positions)
        self._moved = None

    def _set_pattern(self, positions: Tensor) -> None:
        """Resize the parameter in place, so that an optimiser that holds it goes on working."""
        if torch.equal(positions, self._pattern.positions):
            return
        self._set_positions(positions)
        values = self.weight_values
        with torch.inference_mode(values.is_inference()):
            resized, values.grad = values.new_empty(len(positions)), None
            # Autograd remembers a parameter's shape until its dtype changes.
            values.data = resized.new_empty(0, dtype=torch.complex64)
            values.data = resized

    def checked_state(self, state: Mapping[str, Any], prefix: str) -> PrunedWeight | None:
        """The weight that `state` holds for this layer, if any. Raises if it cannot be loaded."""
        if pruned_state.holds_pruned(state, prefix):
            weight = pruned_state.decode(state, prefix)
        elif prefix + "weight" in state:
            weight = PrunedWeight.from_dense(state[prefix + "weight"])
        else:
            return None
        shapes: dict[str, Any] = {"weight": (weight.shape, self._dense_shape)}
        if self.bias is not None and prefix + "bias" in state:
            shapes["bias"] = getattr(state[prefix + "bias"], "shape", ()), tuple(self.bias.shape)
        for name, (found, wanted) in shapes.items():
            if found != wanted:
                raise StateError(
                    f'cannot load "{prefix}{name}": it has shape {list(found)}, but this layer '
                    f"needs {list(wanted)}"
                )
        return weight

    def _receive_pattern(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        if (weight := self.checked_state(state, prefix)) is None:
            return
        self._set_pattern(weight.pattern.positions.cpu())
        is_pruned = pruned_state.holds_pruned(state, prefix)
        for name in pruned_state.PATTERN_KEYS if is_pruned else ["weight"]:
            del state[prefix + name]
        state.setdefault(prefix + pruned_state.VALUES, weight.values.detach())

    def _load_from_state_dict(self, *arguments: Any, **named: Any) -> None:
        # As the last hook: after the user's, which may rename keys, and before any value is copied.
        with self._register_load_state_dict_pre_hook(self._receive_pattern):  # type: ignore[no-untyped-call]
            super()._load_from_state_dict(*arguments, **named)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        entries = pruned_state.encode_pattern(self._dense_shape, self._pattern.positions)
        destination.update({prefix + name: entry for name, entry in entries.items()})

    def extra_repr(self) -> str:
        return f"nnz={self._pattern.nnz}"


def own_attributes(layer: nn.Module) -> dict[str, Any]:
    """The plain attributes beyond those of every module."""
    common = vars(nn.Module())
    return {name: value for name, value in vars(layer).items() if name not in common}
