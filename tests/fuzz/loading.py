"""Loads a file that may be anything. It must be refused, or agree with plain PyTorch."""

import contextlib
import re
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch

import skimconv as sc
from fuzz import operands
from fuzz.arena import ARENA
from skimconv.compiler.capture.aliasing import mapped
from skimconv.compiler.capture.operation import is_random
from skimconv.compiler.capture.operators import tensors_in
from skimconv.compiler.saving import container, reading, sizes
from skimconv.compiler.structure import split, split_arguments

_MOST_ELEMENTS = 1 << 21
_OUT_OF_MEMORY = re.compile("(to|t) allocate|bad_alloc|MemoryError")
_OF_VALUES = re.compile("out of (bounds|range)|ZeroDivisionError|invalid max index")
_IN_ANY_ORDER = re.compile(r"[._]put\.|\.scatter\.|unpool")  # where indices repeat
_ROUNDINGS = {torch.float64: 1e-7, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_LARGEST = 1e4  # beyond which the order of a sum decides what overflows


@contextlib.contextmanager
def scratch_file(draw):
    """Meanwhile the limits are low, and what is loaded lies against guard pages."""

    def guarded_read(path, read=container.read):
        description, tensors = read(path)
        return description, [ARENA.copy_of(x, draw.side()) if x.numel() else x for x in tensors]

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(sizes, "MOST_ELEMENTS", _MOST_ELEMENTS),
        mock.patch.object(reading, "MOST_ELEMENTS", _MOST_ELEMENTS),
        mock.patch.object(container, "read", guarded_read),
        warnings.catch_warnings(),
        torch.no_grad(),
    ):
        warnings.simplefilter("ignore")
        yield Path(folder) / "model.safetensors"


def outcome(draw, path, inputs):
    """How far the file got."""
    stage = "refused by load"
    try:
        loaded, stage = sc.load(path), "refused by a call"
        if isinstance(loaded, sc.Stream):  # or the reference would have to hold values too
            loaded.threshold = loaded.tolerance = 0
            loaded.layer_thresholds = dict.fromkeys(loaded.layer_thresholds, 0)
        stages = {_call(draw, loaded, inputs, is_first=True)}
        stages |= {_call(draw, loaded, [_changed(x) for x in inputs]) for _ in range(2)}
    except _RefusedError as error:
        return _refused(draw, error.__cause__, stage)
    except ValueError as error:
        if stage != "refused by load":
            raise
        return _refused(draw, error, stage)
    return "agreed" if "agreed" in stages else "ran"


class _RefusedError(Exception):
    pass


def _refused(draw, error, stage):
    assert not _OUT_OF_MEMORY.search(str(error)), error  # a limit must come first
    draw.note(refusal=str(error))
    return stage


def _changed(x):
    if not x.numel():
        return x
    other = torch.randn(x.shape).to(x.dtype) if x.is_floating_point() else x.flip([*range(x.ndim)])
    return torch.where(torch.rand(x.shape[2:]) < 0.1, other, x)


def _call(draw, loaded, inputs, is_first=False):
    given, masks = [operands.laid_out(draw, "x", x) for x in inputs], None
    try:
        results, structure = split(loaded(*given))
    except Exception as error:
        if (is_first and isinstance(error, ValueError)) or _OF_VALUES.search(str(error)):
            raise _RefusedError from error
        raise
    if isinstance(loaded, sc.Masked) and not is_first:
        shapes = [(len(y), 1, *y.shape[2:]) if y.ndim > 2 and y.numel() else None for y in results]
        masks = [shape and operands.flags(draw, shape) for shape in shapes]
        results = split(loaded(*given, mask=structure.filled(masks)))[0]
    assert all(
        torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(given, inputs, strict=True)
    )
    return _compare(loaded._model.traced(*split_arguments(given, {})), inputs, results, masks)


def _compare(trace, inputs, results, masks):
    """A forged model may magnify rounding without bound, so noise shows how much to allow."""
    nodes = trace.graph.nodes
    is_tame = not any(is_random(x) or _IN_ANY_ORDER.search(str(x.target)) for x in nodes)

    def plain(_, target, /, *positional, **named):
        nonlocal is_tame
        result = target(*positional, **named)
        floats = (x for x in tensors_in(positional, named, result) if x.is_floating_point())
        is_tame &= all((x.abs() < _LARGEST).all() for x in floats)
        return result

    def noisy(_, target, /, *positional, **named):
        return mapped(target(*positional, **named), _with_noise)

    inputs = [x.contiguous() for x in inputs]
    expected = trace.run(inputs, plain)
    assert [(y.shape, y.dtype) for y in results] == [(y.shape, y.dtype) for y in expected]
    if not is_tame:
        return "ran"
    others = [trace.run(inputs, noisy) for _ in range(3)]
    for number, (found, wanted) in enumerate(zip(results, expected, strict=True)):
        spread = torch.stack([each[number].double() - wanted.double() for each in others]).abs()
        if not wanted.numel() or not spread.isfinite().all():
            continue
        if masks is not None and masks[number] is not None:
            wanted = wanted.masked_fill(~masks[number], 0)  # noqa: PLW2901
        torch.testing.assert_close(found.double(), wanted.double(), rtol=0, atol=8 * spread.max())
    return "agreed"


def _with_noise(x):
    if not (isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel()):
        return x
    size = _ROUNDINGS[x.dtype] * max(float(x.abs().max()), 0.1)
    return x + size * torch.randn(x.shape).sign().to(x.dtype)
