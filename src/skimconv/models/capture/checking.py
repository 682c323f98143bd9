"""Compares a trace with the model itself, so that whatever tracing missed becomes a fallback."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from skimconv.backends import backend
from skimconv.models.capture.errors import CaptureError, RefusedInputsError
from skimconv.models.capture.tracing import Trace
from skimconv.models.copying import independent_copy
from skimconv.models.structure import Structure, split
from skimconv.nn.masks import generator_states
from skimconv.operands.layout import span

# Both sides call the same operations, except where PyTorch has a shortcut that it does not trace.
_SHARE_OF_DIGITS = 0.6


def layout_of(x: Tensor) -> Hashable:
    """One of few kinds, each of which a trace is checked for once."""
    if x.is_contiguous():
        return None
    order = sorted(range(x.ndim), key=x.stride().__getitem__, reverse=True)
    return *order, x.permute(order).is_contiguous()


def check(trace: Trace, model: nn.Module, inputs: Sequence[Tensor], arguments: Structure) -> None:
    """Raise a `CaptureError` unless they agree, in plain PyTorch. Nothing given is changed."""
    with backend("torch"):
        try:
            _compare(trace, model, inputs, arguments)
        except RefusedInputsError:  # a `view` refuses some layouts, which a wrapper still takes
            if all(x.is_contiguous() for x in inputs):
                raise
            inputs = [x.contiguous() for x in inputs]
            _compare(trace, model, inputs, arguments)
        if any(map(_tells_little, inputs)):
            varied = [_noise(x) if _tells_little(x) else x for x in inputs]
            with contextlib.suppress(RefusedInputsError):
                _compare(trace, model, varied, arguments)


def _compare(
    trace: Trace, model: nn.Module, inputs: Sequence[Tensor], arguments: Structure
) -> None:
    with _same_random_numbers(trace):
        expected, structure = _eager(model, inputs, arguments)
    with _same_random_numbers(trace):
        found = trace.run(inputs)
    if structure != trace.results:
        raise CaptureError("it returns other things when it is traced")
    types = [each.dtype for each in (*inputs, *expected) if _is_inexact(each)]
    tolerance = max((torch.finfo(each).eps for each in types), default=0) ** _SHARE_OF_DIGITS
    for number, pair in enumerate(zip(found, expected, strict=True)):
        if not _agree(*pair, tolerance):
            raise CaptureError(f"its output {number} comes out differently when it is traced")


def _eager(
    model: nn.Module, inputs: Sequence[Tensor], arguments: Structure
) -> tuple[list[Tensor], Structure]:
    copies, model = [_copy(x) for x in inputs], independent_copy(model, with_hooks=True)
    positional, named = arguments.filled(copies)
    generators = generator_states()
    try:
        result = model(*positional, **named)
    except Exception as error:
        raise RefusedInputsError(f"it raises {error!r}") from error
    if generator_states() != generators:
        raise CaptureError("it draws random numbers from Python or NumPy")
    if any(each._version for each in copies):
        raise CaptureError("it changes its inputs")
    return split(result)


def _copy(x: Tensor) -> Tensor:
    """With the same strides, gaps included."""
    memory = x.as_strided((span(x.shape, x.stride()),), (1,)).clone()
    return memory.as_strided(x.shape, x.stride())


def _same_random_numbers(trace: Trace) -> contextlib.ExitStack[Any]:
    """Puts back the generators that the trace draws from."""
    stack = contextlib.ExitStack()
    for device in trace.random_devices():
        others = [] if device.type in ("cpu", "meta") else [device]
        kind = device.type if others else "cpu"
        stack.enter_context(torch.random.fork_rng(others, device_type=kind))
    return stack


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _tells_little(x: Tensor) -> bool:
    """A warm-up with zeros would pass nearly any trace, and so would NaN."""
    if not x.is_floating_point() or x.is_meta or x.numel() < 2:
        return False
    low, high = (float(each) for each in x.aminmax())
    return not 0 < high - low < float("inf")


def _noise(x: Tensor) -> Tensor:
    drawn = torch.randn(x.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return torch.empty_like(x).copy_(drawn)


def _agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if (found.shape, found.dtype, found.device) != (
        expected.shape,
        expected.dtype,
        expected.device,
    ):
        return False
    if found.is_meta or not found.numel():
        return True
    if not _is_inexact(found):
        return torch.equal(found, expected)
    wide = torch.promote_types(found.dtype, torch.float32)
    found, expected = found.to(wide), expected.to(wide)
    usual = float(expected.abs().nan_to_num(0, 0, 0).div_(expected.numel()).sum())
    return torch.allclose(found, expected, tolerance, tolerance * usual, equal_nan=True)
