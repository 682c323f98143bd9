"""Keeps `torch.compile` out of code whose sizes depend on the data."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch._compile import _disable_dynamo

P = ParamSpec("P")
R = TypeVar("R")


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without importing the compiler, which takes a second."""
    disabled: Callable[P, R] = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> R:
        return (disabled if "torch._dynamo" in sys.modules else function)(*arguments, **named)

    return call
