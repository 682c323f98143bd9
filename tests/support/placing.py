"""A default device for the tests' own tensors, which skimconv does not see.

PyTorch's is a torch-function mode. It would send every call through the dispatcher, and would give
a device to what skimconv makes without naming one.
"""

import contextlib
import functools
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.jit._builtins import _register_builtin
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

import skimconv as sc

FACTORIES = (
    *("empty", "empty_strided", "zeros", "ones", "full", "eye", "arange", "linspace", "logspace"),
    *("rand", "randn", "randint", "randperm", "tensor", "scalar_tensor"),
    *("as_tensor", "asarray", "sparse_coo_tensor"),
)

_TESTS, _PRODUCT = str(Path(__file__).parents[1]), str(Path(sc.__file__).parent)


def _is_for_tests(frame):
    """Whether the nearest of them asks, or has called the constructor of a layer that does."""
    entered = None  # the outermost frame of skimconv so far
    while frame and not frame.f_code.co_filename.startswith(_TESTS):
        if frame.f_code.co_filename.startswith(_PRODUCT):
            entered = frame
        frame = frame.f_back
    if entered is None:
        return frame is not None
    if entered.f_code.co_name != "__init__":
        return False
    built = entered.f_locals.get("self")
    is_wrapper = type(built).__module__.startswith("skimconv.models")
    return isinstance(built, torch.nn.Module) and not is_wrapper


@contextlib.contextmanager
def placing(device, forgotten=None):
    """Tensors without a `device=` go to `device`; but skimconv's to `forgotten`, or to the CPU."""

    def chosen():
        if torch.compiler.is_compiling():
            return device
        if any(isinstance(each, DeviceContext) for each in _get_current_function_mode_stack()):
            return None
        return device if _is_for_tests(sys._getframe(2)) else forgotten

    def placed(factory):
        @functools.wraps(factory)
        def make(*arguments, **named):
            if named.get("device") is None and (place := chosen()) is not None:
                keeps = place == forgotten and any(map(torch.is_tensor, arguments[:1]))
                named |= {} if keeps else {"device": place}
            return factory(*arguments, **named)

        return make

    def default_device(original=torch.get_default_device):
        is_test = sys._getframe(1).f_code.co_filename.startswith(_TESTS)
        return torch.device(device) if is_test else original()

    _device_constructors()  # it remembers what it first finds in `torch`
    factories = {name: placed(getattr(torch, name)) for name in FACTORIES}
    for name, factory in factories.items():
        _register_builtin(factory, f"aten::{name}")  # forward mode scripts code that calls them
    with mock.patch.multiple(torch, get_default_device=default_device, **factories):
        yield
