"""For work whose Python code depends on the values of tensors."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch.compiler import is_dynamo_compiling

from skimconv.core import private

P = ParamSpec("P")
R = TypeVar("R")


def untraceable(name: str, advice: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`torch.compile` runs it between two graphs. Where there must be one, the error advises."""
    reason = f"{name} reads the values of tensors in Python, so no graph can hold it: {advice}"

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        eagerly = private.eager(function)

        @functools.wraps(function)
        def call(*arguments: P.args, **named: P.kwargs) -> R:
            if is_dynamo_compiling():
                private.break_graph(reason)
            elif private.is_exporting() and private.is_faking():
                raise RuntimeError(reason)
            return eagerly(*arguments, **named)

        return call

    return decorate
