"""Arithmetic, logic, casts and activations."""

import functools
import math
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from skimconv.compiler.onnx.operators.table import cast, operator
from skimconv.compiler.onnx.values import Operand, Place, is_on_host, number

_AS_IN_TORCH = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log"
_AS_IN_TORCH += " Log1p Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _AS_IN_TORCH.split()},
    "BitwiseNot": torch.bitwise_not,
    "HardSwish": F.hardswish,
    "Mish": F.mish,
    "Not": torch.logical_not,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
}
_FOLDED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "Sub": torch.sub,
    "Sum": torch.add,
    "Xor": torch.logical_xor,
}


def _enter_unary(name: str, function: Callable[[Tensor], Tensor]) -> None:
    @operator(name)
    def unary(x: Tensor) -> Tensor:
        return function(x)


def _enter_folded(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @operator(name)
    def folded(*operands: Tensor) -> Tensor:
        return functools.reduce(function, operands)


for _name, _unary in _UNARY.items():
    _enter_unary(_name, _unary)
for _name, _binary in _FOLDED.items():
    _enter_folded(_name, _binary)


@operator("Identity")
def identity(x: Operand) -> Operand:
    return x


@operator("Dropout", outputs=2)
def dropout(
    x: Tensor,
    ratio: Operand | None = None,
    training_mode: bool | None = None,
    *,
    seed: int = 0,
    outputs: int,
) -> Tensor | tuple[Tensor, Tensor]:
    if training_mode and (ratio is None or number(ratio)):
        raise ValueError("it is in training mode")
    return x if outputs == 1 else (x, torch.ones_like(x, dtype=torch.bool))


@operator("Cast")
def cast_to(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "", place: Place) -> Tensor:
    return cast(x, place.dtype(to))


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "") -> Tensor:
    return cast(x, like.dtype)


@operator("Mean")
def mean(*operands: Tensor) -> Tensor:
    return functools.reduce(torch.add, operands) / len(operands)


@operator("Div")
def div(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@operator("Pow")
def power(x: Tensor, exponent: Operand, *, place: Place) -> Tensor:
    if is_on_host(exponent) and math.prod(exponent.shape) == 1 and exponent.ndim <= x.ndim:
        return cast(x ** number(exponent), x.dtype)
    return cast(x ** place.tensor(exponent), x.dtype)


@operator("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@operator("Clip")
def clip(
    x: Tensor,
    min: Operand | None = None,  # noqa: A002  (the names of the attributes)
    max: Operand | None = None,  # noqa: A002
    *,
    place: Place,
) -> Tensor:
    if min is None and max is None:
        return x
    if x.is_floating_point() and is_on_host([min, max]):
        # Exporters write the largest float32 for "no bound", which 16 bits cannot hold.
        largest = torch.finfo(x.dtype).max
        low = -math.inf if min is None or number(min) < -largest else number(min)
        high = math.inf if max is None or number(max) > largest else number(max)
        return F.hardtanh(x, low, high) if low < high else x.clamp(low, high)
    return x.clamp(place.tensor(min), place.tensor(max))


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    if x.is_floating_point():
        if slope.numel() == 1:
            return F.prelu(x, slope.reshape(1))
        if slope.numel() in slope.shape:
            axis = x.ndim - slope.ndim + slope.shape.index(slope.numel())
            if axis == 1:
                return F.prelu(x, slope.flatten())
            if x.ndim > 1:
                return F.prelu(x.movedim(axis, 1), slope.flatten()).movedim(1, axis)
    return torch.where(x < 0, x * slope, x)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732631922, gamma: float = 1.0507010221) -> Tensor:
    return F.elu(x, alpha) * gamma


@operator("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:
        return F.hardsigmoid(x)
    return F.hardtanh(x * alpha + beta, 0.0, 1.0)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.threshold(x, alpha, 0.0)


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return cast(torch.where(x.abs() > lambd, x - x.sign() * bias, 0), x.dtype)
