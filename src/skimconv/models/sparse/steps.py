"""The calls that a sparse convolution can take into its kernel, as a model writes them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from skimconv.core.activation import RELU, Activation
from skimconv.core.memory import wide_dtype


class Norm(NamedTuple):
    mean: Tensor
    variance: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def fits(self, y: Tensor) -> bool:
        given = [each for each in self[:4] if each is not None]
        return self.mean.dtype in (y.dtype, wide_dtype(y)) and all(
            _is_plain(each, y.shape[1:], self.mean.dtype) for each in given
        )


class Residual(NamedTuple):
    other: Tensor

    def fits(self, y: Tensor) -> bool:
        other = self.other
        is_strided = isinstance(other, Tensor) and not other.is_nested
        return is_strided and (other.shape, other.dtype) == (y.shape, y.dtype)

    @property
    def is_readable(self) -> bool:
        """By a kernel. A promise becomes so when it is kept."""
        return _is_plain(x := self.other, x.shape, x.dtype) and x.is_contiguous()


class Activate(NamedTuple):
    activation: Activation

    def fits(self, y: Tensor) -> bool:
        numbers = self.activation.numbers
        are_plain = all(type(each) in (int, float) and not math.isnan(each) for each in numbers)
        are_ordered = are_plain and [*numbers] == sorted(numbers)
        return are_ordered and (self.activation.is_exact or y.dtype != torch.float64)


Step: TypeAlias = Norm | Residual | Activate
ORDER = Norm, Residual, Activate  # in which a kernel applies them, each at most once


class Reading(NamedTuple):
    """Of one call: `step` on `x`."""

    x: Tensor
    step: Step
    is_in_place: bool


def _is_plain(x: object, shape: torch.Size, dtype: torch.dtype) -> bool:
    return (
        isinstance(x, Tensor)
        and type(x) in (Tensor, torch.nn.Parameter)
        and x.layout == torch.strided
        and (x.shape, x.dtype, x.is_cpu, x.is_neg()) == (shape, dtype, True, False)
    )


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> list[Reading]:
    if training or running_mean is None or running_var is None or not eps > 0:
        return []
    return [Reading(x, Norm(running_mean, running_var, weight, bias, eps), False)]


_Reader: TypeAlias = Callable[..., list[Reading]]


def _activation(describe: Callable[..., Activation], in_place: bool) -> _Reader:
    def read(x: Tensor, /, *rest: Any, inplace: bool = in_place, **named: Any) -> list[Reading]:
        return [Reading(x, Activate(describe(*rest, **named)), inplace)]

    return read


def _hardtanh(min_val: float = -1.0, max_val: float = 1.0) -> Activation:
    return Activation("clamp", (min_val, max_val))


def _leaky_relu(negative_slope: float = 0.01) -> Activation:
    return Activation("leaky_relu", (negative_slope,))


def _gelu(*, approximate: str = "none") -> Activation:
    return {"none": Activation("gelu"), "tanh": Activation("gelu_tanh")}[approximate]


# PyTorch's Python functions pass on all but their input by name.
_ACTIVATIONS: dict[str, Callable[..., Activation]] = {
    "relu": lambda: RELU,
    "relu6": lambda: Activation("clamp", (0.0, 6.0)),
    "hardtanh": _hardtanh,
    "leaky_relu": _leaky_relu,
    "hardsigmoid": lambda: Activation("hardsigmoid"),
    "hardswish": lambda: Activation("hardswish"),
    "sigmoid": lambda: Activation("sigmoid"),
    "silu": lambda: Activation("silu"),
    "tanh": lambda: Activation("tanh"),
    "gelu": _gelu,
}
_READERS: dict[object, _Reader] = {
    getattr(owner, name + end): _activation(describe, in_place=bool(end))
    for name, describe in _ACTIVATIONS.items()
    for owner in (torch, F, Tensor)
    for end in ("", "_")
    if hasattr(owner, name + end)
}
_READERS[F.batch_norm] = _batch_norm
_READERS |= dict.fromkeys(
    (torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__),
    lambda x, y, /: [Reading(x, Residual(y), False), Reading(y, Residual(x), False)],
)
_READERS |= dict.fromkeys(
    (Tensor.add_, Tensor.__iadd__), lambda x, y, /: [Reading(x, Residual(y), True)]
)


def readings(function: object, positional: Any, named: dict[str, Any]) -> list[Reading]:
    """Every way to see a call as a step. Arguments such as `out` or `alpha` leave none."""
    try:
        return _READERS[function](*positional, **named) if function in _READERS else []
    except (TypeError, KeyError):
        return []
