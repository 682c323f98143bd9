"""Random operands in random layouts, each against a guard page, and the comparison of results."""

from unittest import mock

import numpy as np
import torch

from fuzz.arena import ARENA
from skimconv.core import memory
from support import tensors
from support.compare import assert_exact
from support.reference import as_array

_LAYOUTS = {
    "contiguous": 6,
    "channels_last": 8,
    "sliced": 1,
    "sliced_channels_last": 1,
    "reversed_axes": 1,
}
_MASK_DTYPES = (torch.bool, torch.bool, torch.bool, torch.uint8, torch.int64, torch.float32)


def _guarded(tensor, side):
    return ARENA.copy_of(tensor, side) if tensor.numel() else tensor


def guarded_results(side):
    """What the library allocates for its kernels starts as NaN, against a guard page."""
    empty = memory.empty

    def guarded_empty(*arguments, **named):
        tensor = empty(*arguments, **named)
        return _guarded(tensor.fill_(torch.nan if tensor.is_floating_point() else -1), side)

    return mock.patch.object(memory, "empty", guarded_empty)


def laid_out(draw, name, tensor):
    """The same values."""
    layout = draw.weighted(_LAYOUTS)
    has_channels = tensor.ndim > 2 and tensor.is_floating_point()
    # Slicing doubles every axis.
    is_too_large = layout == "sliced" and tensor.numel() << tensor.ndim > 1 << 20
    if is_too_large or ("channels" in layout and not has_channels):
        layout = "contiguous"
    draw.note(**{name: f"{list(tensor.shape)} {layout}"})
    return _guarded(tensors.LAYOUTS[layout](tensor), draw.side())


def operand(draw, name, shape, writable=False):
    """Whole numbers. Unless `writable`, some are expanded along an axis, or negated lazily."""
    stored = list(shape)
    if not writable and draw.chance(0.06):
        axis = draw.randrange(len(shape))
        stored[axis] = min(stored[axis], 1)
    numbers = tensors.integers(*stored, dtype=draw.dtype, most=1 if draw.dtype.itemsize == 2 else 3)
    tensor = laid_out(draw, name, numbers).expand(shape)
    return torch._neg_view(tensor) if not writable and draw.chance(0.02) else tensor


def flags(draw, shape):
    """None set, all, one, scattered ones, or a box."""
    kind = draw.weighted({"none": 1, "all": 1, "one": 1, "scattered": 6, "box": 5})
    draw.note(flags=kind)
    if kind == "scattered":
        return tensors.random_mask(*shape, share=draw.choice([0.01, 0.1, 0.5, 0.95]))
    found = torch.full(shape, kind == "all")
    if kind == "one" and found.numel():
        found.view(-1)[draw.choice([0, -1, draw.randrange(found.numel())])] = True
    if kind == "box":
        margins = [(draw.randint(0, size // 4), draw.randint(0, size // 4)) for size in shape]
        found[tuple(slice(start, -end or None) for start, end in margins)] = True
    return found


def mask(draw, batch, spatial):
    """In any accepted shape and dtype."""
    shape = (*draw.choice([(), (batch,), (batch, 1)]), *spatial)
    return laid_out(draw, "mask", flags(draw, shape).to(draw.choice(_MASK_DTYPES)))


def assert_same(actual, expected):
    """Exactly, unless sums come near where a 16-bit type skips integers: routes round apart."""
    expected = as_array(expected)
    if np.array_equal(as_array(actual), expected):
        return
    step = torch.finfo(actual.dtype).eps * np.abs(expected).max(initial=0)
    if actual.itemsize > 2 or step <= 0.5:
        assert_exact(actual, expected)
    else:
        np.testing.assert_allclose(as_array(actual), expected, rtol=0, atol=2 * step, strict=True)
