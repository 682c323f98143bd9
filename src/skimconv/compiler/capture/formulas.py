"""Rules for elementwise arithmetic and activations. Each gives None if it cannot."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.compiler.capture.building import GraphBuilder, Space
from skimconv.compiler.capture.operation import Operation, Seen
from skimconv.compiler.graph import Convolution, Value
from skimconv.core.activation import RELU, Activation
from skimconv.core.operations import COPY, Formula

_of = Formula.of
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_ACTIVATIONS = {
    "relu": RELU,
    "relu6": Activation("clamp", (0.0, 6.0)),
    "hardsigmoid": Activation("hardsigmoid"),
    "hardswish": Activation("hardswish"),
    "sigmoid": Activation("sigmoid"),
    "silu": Activation("silu"),
    "tanh": Activation("tanh"),
}
_UNARY = {name: _of(activation, 0) for name, activation in _ACTIVATIONS.items()}
_UNARY |= {name: _of(name, 0) for name in ("neg", "abs", "sqrt", "rsqrt", "reciprocal")}
_UNARY |= {name: _of(name, 0) for name in ("exp", "log", "mish")}
_UNARY |= {"square": _of("mul", 0, 0)}
_POWERS = {1: COPY, 2: _UNARY["square"], 3: _of("mul", _UNARY["square"], 0)}
_POWERS_OF = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
_BINARY = {name: name for name in ("add", "sub", "mul", "div", "maximum", "minimum")}
_BINARY |= {"rsub": "sub", "subtract": "sub", "multiply": "mul", "max": "maximum", "min": "minimum"}
_BINARY |= {"divide": "div", "true_divide": "div"}

_Found = tuple[Formula, Sequence[Any]]  # with its operands: computed, constant or plain numbers


def leading_space(g: GraphBuilder, operation: Operation) -> Space:
    """That of an operand with the result's shape; a convolution's, so that it can take the rest."""
    shape = operation.result.shape
    whole = [x for x in operation.computed if x.shape == shape]

    def is_convolved(x: Seen) -> bool:
        return x.value in g.producers and isinstance(g.producers[x.value].operation, Convolution)

    return Space.of(max(whole, key=is_convolved)) if whole else Space.plain(len(shape))


def recognise(g: GraphBuilder, operation: Operation) -> Seen | None:
    result = operation.result
    is_float = all(x.value.is_float and x.value.device == result.device for x in operation.computed)
    if not (is_float and result.is_float) or (found := _formula(g, operation)) is None:
        return None
    space, inputs = leading_space(g, operation), list[Value]()
    numbers: dict[int, Formula] = {}
    for operand in found[1]:
        if id(operand) not in numbers:
            numbers[id(operand)] = Formula(len(inputs))
            is_scalar = isinstance(operand, Tensor) and not operand.ndim
            if is_scalar or not isinstance(operand, (Seen, Tensor)):
                inputs.append(Value.holding(operand) if is_scalar else g.number(operand, result))
            else:
                inputs.append(g.value(operand, space))
    formula = found[0].given([numbers[id(operand)] for operand in found[1]])
    return g.add_in(space, formula, inputs, result)


def _formula(g: GraphBuilder, operation: Operation) -> _Found | None:
    name, given = operation.name, operation.arguments
    if name in _BINARY and "other" in given:
        return _binary(g, operation)
    if name in ("to", "_to_copy", "type_as") and isinstance(operation.positional[0], Seen):
        return COPY, operation.positional[:1]
    if name in ("addcmul", "addcdiv") and given["value"] == 1:
        operands = _operands(g, operation.result, operation.positional[:3], is_rounded=False)
        return _of("add", 0, _of(name[-3:], 1, 2)), operands
    if (x := operation.only_float()) is None:
        return None
    if name in _UNARY:
        return _UNARY[name], [x]
    if name in ("batch_norm", "instance_norm", "_native_batch_norm_legit_no_training"):
        if given.get("training") or given.get("use_input_stats"):
            return None
        statistics = (
            given[each] for each in ("running_mean", "running_var", "weight", "bias", "eps")
        )
        return _of("affine", 0, 1, 2), [x, *g.derived(_batch_norm, *statistics, len(x.axes))]
    numbers = [*given.values()][1:]
    if name == "prelu" and (numbers[0].numel() > 1 or numbers[0].is_meta):
        return _of("prelu", 0, 1), [x, g.derived(_per_channel, numbers[0], len(x.axes))]
    if name == "prelu":
        name, numbers = "leaky_relu", [numbers[0].item()]
    if any(isinstance(number, Tensor) for number in numbers):
        return None
    if (activation := _activation(name, numbers)) is not None:
        return _of(activation, 0), [x]
    return _with_numbers(name, x, numbers)


def _activation(name: str, numbers: list[Any]) -> Activation | None:
    if name == "gelu":
        return Activation("gelu_tanh" if numbers == ["tanh"] else "gelu")
    if name == "leaky_relu":
        return Activation("leaky_relu", (float(numbers[0]),))
    bounds = {"clamp_min": [*numbers, None], "clamp_max": [None, *numbers]}
    bounds |= dict.fromkeys(("hardtanh", "clamp", "clip"), numbers)
    if name not in bounds or any(each is not None and math.isnan(each) for each in numbers):
        return None
    low, high = bounds[name]
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return Activation("clamp", (float(min(low, high)), float(high)))  # if they cross, `high` wins


def _with_numbers(name: str, x: Seen, numbers: list[Any]) -> _Found | None:
    if name == "pow" and numbers[0] in _POWERS:
        return _POWERS[numbers[0]], [x]
    if name == "pow" and numbers[0] in _POWERS_OF:
        return _UNARY[_POWERS_OF[numbers[0]]], [x]
    if name == "pow" and math.isfinite(numbers[0]) and numbers[0] % 1:
        return _of("pow", 0, 1), [x, numbers[0]]
    if name == "elu" and numbers[1:] == [1, 1]:
        return _of("elu", 0, 1), [x, numbers[0]]
    if name == "celu" and numbers[0] > 0:
        return _of("mul", _of("elu", _of("div", 0, 1), 2), 1), [x, numbers[0], 1.0]
    if name == "selu":
        return _of("mul", _of("elu", 0, 1), 2), [x, _SELU_ALPHA, _SELU_SCALE]
    if name == "softplus":
        return _of("div", _of("softplus", _of("mul", 0, 1), 2), 1), [x, *numbers]
    if name == "log_sigmoid":
        return _of("neg", _of("softplus", _of("neg", 0), 1)), [x, 20.0]
    return None


def _binary(g: GraphBuilder, operation: Operation) -> _Found | None:
    given, step, result = operation.arguments, _BINARY[operation.name], operation.result
    if given.get("alpha", 1) != 1 or given.get("rounding_mode"):
        return None
    operands = [given["self"], given["other"]][:: -1 if operation.name == "rsub" else 1]
    # On the CPU, PyTorch first rounds a summand to the tensor's dtype.
    is_rounded = step not in ("mul", "div") and result.is_on_cpu
    return _of(step, 0, 1), _operands(g, result, operands, is_rounded)


def _operands(g: GraphBuilder, result: Value, given: Sequence[Any], is_rounded: bool) -> list[Any]:
    settings = result.dtype, result.device, is_rounded
    return [x if isinstance(x, Seen) else g.derived(_operand, x, *settings) for x in given]


def _operand(constant: Any, dtype: torch.dtype, device: torch.device, is_rounded: bool) -> Tensor:
    if isinstance(constant, Tensor) and constant.ndim:
        return constant.to(dtype)
    wide = torch.promote_types(dtype, torch.float32)
    number = torch.as_tensor(constant, dtype=wide, device=device)
    return number.to(dtype).to(wide) if is_rounded else number


def _per_channel(numbers: Tensor, rank: int) -> Tensor:
    wide = torch.promote_types(numbers.dtype, torch.float32)
    return numbers.to(wide).contiguous().view([-1, *[1] * (rank - 2)] if rank else [])


def _batch_norm(
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rank: int,
) -> list[Tensor]:
    """Its scale and shift."""
    precise = variance.float() if variance.is_mps else variance.double()  # Apple's GPUs have none
    scale = (precise + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - scale * mean
    wide = torch.promote_types(variance.dtype, torch.float32)
    return [_per_channel(each.to(wide), rank) for each in (scale, shift)]
