"""Shows what is launched, and catches the host reading the device. Importing it needs no Triton."""

import contextlib
import importlib
import threading
import traceback
from typing import NamedTuple
from unittest import mock

import torch

_READING_METHODS = (
    *("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"),
    *("nonzero", "argwhere", "equal", "masked_select", "unique", "unique_consecutive"),
)
_READING_FUNCTIONS = "equal", "allclose", "nonzero", "argwhere", "masked_select", "unique"


def module(name):
    return importlib.import_module(f"skimconv.backends.triton.{name}")


class Launch(NamedTuple):
    name: str
    programs: int
    arguments: dict

    @property
    def form(self):
        """All that Triton could compile or tune for: everything but the contents of tensors."""
        return self.name, self.programs, {k: _form(v) for k, v in self.arguments.items()}


def _form(value):
    if isinstance(value, tuple):
        return tuple(map(_form, value))
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), value.data_ptr() % 16
    return repr(value)


@contextlib.contextmanager
def around_launches(wrapper):
    """`wrapper(run, launch)` takes the place of each launch, which `run(arguments)` performs."""
    original = module("launch")._run

    def wrapped(kernel, programs, device, arguments):
        launch = Launch(kernel.fn.__name__, programs, arguments)
        wrapper(lambda given: original(kernel, programs, device, given), launch)

    with mock.patch.object(module("launch"), "_run", wrapped):
        yield


@contextlib.contextmanager
def launches():
    """Yields a list that gathers them."""
    seen = []

    def record(run, launch):
        seen.append(launch)
        run(launch.arguments)

    with around_launches(record):
        yield seen


def names(seen):
    return {launch.name for launch in seen}


def arguments_of(seen, name, *keys):
    """The different values that kernel `name` got for `keys`."""
    return {tuple(each.arguments[key] for key in keys) for each in seen if each.name == name}


@contextlib.contextmanager
def never_waiting():
    with waits() as reads:
        yield
    assert not reads, f"the host waits in {reads[0]}"


@contextlib.contextmanager
def waits():
    """Yields a list of the reads of tensors; not the interpreter's, which stands for the device."""
    reads, kernel = [], threading.local()

    def on_device(run, launch):
        kernel.is_running = True
        try:
            run(launch.arguments)
        finally:
            kernel.is_running = False

    def trap(owner, name, reads_with=lambda *_: True):
        original = getattr(owner, name)

        def trapped(*arguments, **named):
            if not getattr(kernel, "is_running", False) and reads_with(*arguments):
                reads.append(f"{name}\n" + "".join(traceback.format_stack(limit=4)[:-1]))
            return original(*arguments, **named)

        return mock.patch.object(owner, name, trapped)

    with contextlib.ExitStack() as stack:
        stack.enter_context(around_launches(on_device))
        for name in _READING_METHODS:
            stack.enter_context(trap(torch.Tensor, name))
        for name in _READING_FUNCTIONS:
            stack.enter_context(trap(torch, name))
        stack.enter_context(trap(torch.Tensor, "__getitem__", _selects_by_mask))
        yield reads


def _selects_by_mask(_, index):
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(each, torch.Tensor) and each.dtype == torch.bool for each in parts)
