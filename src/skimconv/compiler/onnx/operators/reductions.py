"""Operators along axes: reductions, running sums, extremes, softmax and transforms."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from skimconv.compiler.onnx.operators.table import axis_of, cast, operator, widened
from skimconv.compiler.onnx.values import Operand, number

_Reduction = Callable[[Tensor, list[int], bool], Tensor]


def _floats(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def _product(x: Tensor, axes: list[int], keeps: bool) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x if keeps else x.squeeze(axes)


def _extreme(reduction: _Reduction, is_largest: bool) -> _Reduction:
    def extreme(x: Tensor, axes: list[int], keeps: bool) -> Tensor:
        if x.numel():
            return reduction(x, axes, keeps)
        bounds: tuple[float, float] = (-torch.inf, torch.inf)
        if x.dtype == torch.bool:
            bounds = False, True
        elif not x.is_floating_point():
            bounds = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
        return torch.full_like(x.sum(axes, keeps), bounds[not is_largest], dtype=x.dtype)

    return extreme


_REDUCTIONS: dict[str, _Reduction] = {
    "ReduceL1": lambda x, *how: x.abs().sum(*how),
    "ReduceL2": lambda x, *how: torch.linalg.vector_norm(_floats(x), 2, *how),
    "ReduceLogSum": lambda x, *how: x.sum(*how).log(),
    "ReduceLogSumExp": lambda x, *how: widened(_floats(x)).logsumexp(*how),
    "ReduceMax": _extreme(torch.amax, is_largest=True),
    "ReduceMean": lambda x, *how: _floats(x).mean(*how),
    "ReduceMin": _extreme(torch.amin, is_largest=False),
    "ReduceProd": _product,
    "ReduceSum": lambda x, *how: x.sum(*how),
    "ReduceSumSquare": lambda x, *how: x.square().sum(*how),
}


def _enter_reduction(name: str, reduction: _Reduction) -> None:
    @operator(name)
    def reduce(
        x: Tensor,
        axes: list[int] | int | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        axes = [axes] if isinstance(axes, int) else axes
        if not x.ndim or (noop_with_empty_axes and not axes):  # it still squares, say
            return cast(reduction(x.unsqueeze(0), [0], False), x.dtype)
        along = sorted({axis_of(axis, x.ndim) for axis in axes or range(x.ndim)})
        return cast(reduction(x, along, bool(keepdims)), x.dtype)


def _enter_position(name: str, find: Callable[[Tensor, int, bool], Tensor]) -> None:
    @operator(name)
    def position(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))


def _enter_softmax(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @operator(name)
    def softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        # Until then, `axis` and all after it counted as one.
        first = min(1, x.ndim - 1) if axis is None else axis_of(axis, x.ndim)
        if first == x.ndim - 1:
            return function(x, first)
        return function(x.flatten(first), first).reshape(x.shape)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


for _name, _reduction in _REDUCTIONS.items():
    _enter_reduction(_name, _reduction)
_enter_position("ArgMax", torch.argmax)
_enter_position("ArgMin", torch.argmin)
_enter_softmax("Softmax", F.softmax)
_enter_softmax("LogSoftmax", lambda x, axis: cast(F.log_softmax(widened(x), axis), x.dtype))
_enter_softmax("Hardmax", _hardmax)


@operator("CumSum")
def running_sum(x: Tensor, axis: Operand, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along = number(axis)
    y = (x.flip(along) if reverse else x).cumsum(along, dtype=x.dtype)
    if exclusive:
        first = torch.zeros_like(y.narrow(along, 0, 1))
        y = torch.cat([first, y.narrow(along, 0, y.shape[along] - 1)], along)
    return y.flip(along) if reverse else y


@operator("DFT")
def fourier(
    x: Tensor,
    dft_length: int | None = None,
    axis: int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Tensor:
    """The last axis holds a real part, and perhaps an imaginary one."""
    along = axis_of((1 if opset < 20 else -2) if axis is None else axis, x.ndim)
    parts = widened(x).unbind(-1)
    signal = torch.complex(*parts) if len(parts) == 2 else parts[0]
    if onesided:
        transform = torch.fft.irfft if inverse else torch.fft.rfft
    else:
        transform = torch.fft.ifft if inverse else torch.fft.fft
    y = transform(signal, dft_length, along)
    return cast(torch.stack([y.real, y.imag], -1) if y.is_complex() else y.unsqueeze(-1), x.dtype)


@operator("TopK", outputs=2)
def top_k(
    x: Tensor,
    k: Operand,
    *,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,  # noqa: A002  (the name of the attribute)
) -> tuple[Tensor, Tensor]:
    # Among equals the first wins, which `torch.topk` does not promise.
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, number(k)), indices.narrow(axis, 0, number(k))
