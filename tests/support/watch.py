"""Shows which PyTorch operators a piece of code calls, also from inside a custom operator."""

import contextlib

import torch


@contextlib.contextmanager
def aten_calls(word):
    """Yields a set that afterwards holds the names with `word` in them of the aten calls made."""
    names = set()
    with torch.autograd.profiler.profile() as profile:
        yield names
    called = (event.name for event in profile.function_events)
    names.update(name for name in called if name.startswith("aten::") and word in name)
