"""Compares a trace with the model itself, so that whatever tracing missed becomes a fallback."""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from skimconv.backends import backend
from skimconv.compiler.capture import CaptureError, RefusedInputsError
from skimconv.compiler.capture.tracing import Trace
from skimconv.compiler.structure import Structure, split
from skimconv.core import private
from skimconv.core.layout import span
from skimconv.nn.copying import independent_copy
from skimconv.nn.pruning import generator_states

# Both sides call the same operations, except where PyTorch has a shortcut that it does not trace.
_SHARE_OF_DIGITS = 0.6
_CALLS = 2  # the second shows state that no snapshot sees
_CALLS_WITH_DRAWS = 16  # from Python's or NumPy's generator, which the model may ignore


def layouts_of(inputs: Sequence[Tensor]) -> Hashable:
    """One of few kinds, each of which a trace is checked for once."""
    return tuple(map(_layout, inputs))


def _layout(x: Tensor) -> Hashable:
    """Even the stride of an axis of length 1 decides which layout PyTorch gives a result."""
    strides = x.stride()
    if span(x.shape, strides) == x.numel():
        return strides
    return "with gaps", *sorted(range(x.ndim), key=strides.__getitem__)


def check(trace: Trace, model: nn.Module, inputs: Sequence[Tensor], arguments: Structure) -> None:
    """Raise a `CaptureError` unless they agree, in plain PyTorch. Nothing given is changed."""
    model = independent_copy(model, with_hooks=True)
    with backend("torch"):
        if trace.as_written is not None:
            with _same_random_numbers(trace):
                _check_bets(*trace.as_written, inputs)
        try:
            _compare(trace, model, inputs, arguments, _CALLS)
        except RefusedInputsError:  # a `view` refuses some layouts, which a wrapper still takes
            if all(x.is_contiguous() for x in inputs):
                raise
            inputs = [x.contiguous() for x in inputs]
            _compare(trace, model, inputs, arguments, _CALLS)
        if any(map(_tells_little, inputs)):
            varied = [_varied(x) if _tells_little(x) else x for x in inputs]
            with contextlib.suppress(RefusedInputsError):
                _compare(trace, model, varied, arguments, 1)


def accepts(model: nn.Module, inputs: Sequence[Tensor], arguments: Structure) -> bool:
    """Whether a call returns. Nothing given is changed."""
    try:
        _eager(independent_copy(model, with_hooks=True), [*map(_copy, inputs)], arguments)
    except RefusedInputsError:
        return False
    return True


def _compare(
    trace: Trace, model: nn.Module, inputs: Sequence[Tensor], arguments: Structure, calls: int
) -> None:
    found, generators, tolerance = None, generator_states(), _tolerance(trace)
    for call in range(_CALLS_WITH_DRAWS):
        if call >= calls and generator_states() == generators:
            break
        copies = [_copy(x) for x in inputs]
        versions = [private.version_of(each) for each in copies]
        with _same_random_numbers(trace):
            expected, structure = split(_eager(model, copies, arguments))
        if versions != [private.version_of(each) for each in copies]:
            raise CaptureError("it changes its inputs")
        if (structure.spec, repr(structure.leaves)) != (
            trace.results.spec,
            repr(trace.results.leaves),
        ):
            raise CaptureError("it returns other things when it is traced")
        with _same_random_numbers(trace):
            found = trace.run(inputs) if found is None else found
        for number, pair in enumerate(zip(found, expected, strict=True)):
            if not _agree(*pair, tolerance):
                when = "from call to call" if call else "when it is traced"
                raise CaptureError(f"its output {number} comes out differently {when}")


def _eager(model: nn.Module, inputs: Sequence[Tensor], arguments: Structure) -> Any:
    positional, named = arguments.filled(inputs)
    try:
        return model(*positional, **named)
    except Exception as error:
        raise RefusedInputsError(f"it raises {error!r}") from error


def _check_bets(written: Trace, bets: Mapping[str, bool], inputs: Sequence[Tensor]) -> None:
    """By memory and not by values, which a write may happen to leave as they were."""

    def call(name: str, function: Callable[..., Any], /, *positional: Any, **named: Any) -> Any:
        result = function(*positional, **named)
        if name in bets and bets[name] != (
            result.untyped_storage() is positional[0].untyped_storage()
        ):
            raise CaptureError(
                f"it writes in place beside {name}, which copies only in some layouts"
            )
        return result

    written.run([_copy(x) for x in inputs], call)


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


def _is_inexact(x: object) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def _tolerance(trace: Trace) -> float:
    """By the coarsest dtype that it computes in."""
    values = [node.meta.get("val") for node in trace.graph.nodes if node.op == "call_function"]
    steps = [torch.finfo(each.dtype).eps for each in filter(_is_inexact, values)]
    return float(max(steps, default=0) ** _SHARE_OF_DIGITS)


def _tells_little(x: Tensor) -> bool:
    """A warm-up with zeros would pass nearly any trace, and so would NaN."""
    if x.is_meta or x.numel() < 2:
        return False
    return bool((x == x[(0,) * x.ndim]).all() or not x.isfinite().all())


def _varied(x: Tensor) -> Tensor:
    """Noise; but in what may be indices or a padding mask, only the last half changes."""
    result, generator = torch.empty_like(x, device="cpu"), torch.Generator().manual_seed(0)
    if _is_inexact(x):
        result.normal_(generator=generator)
    elif x.dtype == torch.uint8:
        result.random_(generator=generator)
    else:
        result.copy_(x)[..., -(x.shape[-1] // 2) :] = not x.any()
    return result.to(x.device)


def _agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    if found.is_meta or not found.numel():
        return True
    if not _is_inexact(found):
        return torch.equal(found, expected)
    wide = torch.promote_types(found.dtype, torch.float32)
    found, expected = found.to(wide), expected.to(wide)
    usual = float(expected.abs().nan_to_num(0, 0, 0).div_(expected.numel()).sum())
    return torch.allclose(found, expected, tolerance, tolerance * usual, equal_nan=True)
