"""Compares a trace with the model itself, so that whatever tracing missed becomes a fallback."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from skimconv.compiler.capture import CaptureError, RefusedInputsError
from skimconv.compiler.capture.tracing import Trace, strided_copy
from skimconv.compiler.structure import Structure, split
from skimconv.nn.copying import independent_copy
from skimconv.nn.pruning import generator_states

# Both sides call the same operations, except where PyTorch has a shortcut that it does not trace.
_SHARE_OF_DIGITS = 0.6
_CALLS = 2  # the second shows state that is hidden in an iterator, say
_CALLS_WITH_DRAWS = 16  # from Python's or NumPy's generator, which the model may ignore


def check(trace: Trace, model: nn.Module, inputs: Sequence[Tensor], arguments: Structure) -> None:
    """Raise a `CaptureError` unless they agree, in plain PyTorch. Nothing given is changed.

    Other values show what was computed out of the recorder's sight, and taken for a constant.
    """
    model = independent_copy(model, with_hooks=True)
    with contextlib.suppress(RefusedInputsError):
        _compare(trace, model, [*map(_varied, inputs)], arguments)
        if not trace.manner.claims_to_export:  # else it may have passed by a branch that these take
            return
    _compare(trace, model, inputs, arguments)


def accepts(model: nn.Module, inputs: Sequence[Tensor], arguments: Structure) -> bool:
    """Whether a call returns. Nothing given is changed."""
    try:
        _eager(independent_copy(model, with_hooks=True), [*map(strided_copy, inputs)], arguments)
    except RefusedInputsError:
        return False
    return True


def fill_caches(
    trace: Trace, model: nn.Module, inputs: Sequence[Tensor], arguments: Structure
) -> None:
    """By a call of `model` itself, which leaves the inputs and the random numbers as they are."""
    with _same_random_numbers(trace):
        _eager(model, [*map(strided_copy, inputs)], arguments)


def _compare(
    trace: Trace, model: nn.Module, inputs: Sequence[Tensor], arguments: Structure
) -> None:
    found, generators, tolerance = None, generator_states(), _tolerance(trace)
    for call in range(_CALLS_WITH_DRAWS):
        if call >= _CALLS and generator_states() == generators:
            break
        copies = [*map(strided_copy, inputs)]
        with _same_random_numbers(trace):
            expected, structure = split(_eager(model, copies, arguments))
        if not all(_agree(*pair, 0) for pair in zip(copies, inputs, strict=True)):
            raise CaptureError("it changes its inputs")
        if not structure.is_same(trace.results):
            raise CaptureError("it returns other things when it is traced")
        with _same_random_numbers(trace):
            found = trace.run(inputs) if found is None else found
        for number, pair in enumerate(zip(found, expected, strict=True)):
            if not _agree(*pair, tolerance):
                raise CaptureError(
                    f"its output {number} comes out differently when it is traced, or from call "
                    "to call"
                )


def _eager(model: nn.Module, inputs: Sequence[Tensor], arguments: Structure) -> Any:
    positional, named = arguments.filled(inputs)
    try:
        return model(*positional, **named)
    except Exception as error:
        raise RefusedInputsError(f"it raises {error!r}") from error


def _same_random_numbers(trace: Trace) -> contextlib.ExitStack[Any]:
    """Puts back the generators that the trace draws from."""
    stack = contextlib.ExitStack()
    for device in trace.random_devices():
        others = [] if device.type in ("cpu", "meta") else [device]
        kind = device.type if others else "cpu"
        stack.enter_context(torch.random.fork_rng(others, device_type=kind))
    return stack


def _is_inexact(x: object) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def _tolerance(trace: Trace) -> float:
    """By the coarsest dtype that it computes in."""
    values = [node.meta.get("val") for node in trace.graph.nodes if node.op == "call_function"]
    steps = [torch.finfo(each.dtype).eps for each in filter(_is_inexact, values)]
    return float(max(steps, default=0) ** _SHARE_OF_DIGITS)


def _varied(x: Tensor) -> Tensor:
    """Its own values in other places; but a warm-up with zeros or NaN would pass any trace.

    Those become noise, though in what may be indices or a padding mask only the last half changes.
    """
    if x.is_meta or not x.numel():
        return x
    result, generator = torch.empty_like(x, device="cpu"), torch.Generator().manual_seed(0)
    if (x != x[(0,) * x.ndim]).any() and x.isfinite().all():
        result.copy_(x.roll(1) * 0.875 if _is_inexact(x) else x.roll(1))  # another mean too
    elif _is_inexact(x):
        result.normal_(generator=generator)
    elif x.dtype == torch.uint8:
        result.random_(generator=generator)
    else:
        last = torch.atleast_1d(result.copy_(x))
        last[..., -(last.shape[-1] // 2) :] = not x.any()
    return result.to(x.device)


def _agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    if found.is_meta or not found.numel():
        return True
    if (is_equal := torch.equal(found, expected)) or not _is_inexact(found):
        return is_equal
    wide = torch.promote_types(found.dtype, torch.float32)
    found, expected = found.to(wide), expected.to(wide)
    usual = float(expected.abs().nan_to_num(0, 0, 0).div_(expected.numel()).sum())
    return torch.allclose(found, expected, tolerance, tolerance * usual, equal_nan=True)
