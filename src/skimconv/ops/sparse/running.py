"""Chooses the runner of each operation on sparse input."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Concatenate, ParamSpec, TypeVar

from torch.compiler import is_compiling

from skimconv.core import private
from skimconv.ops.sparse.direct import DIRECT, Runner
from skimconv.ops.sparse.operators import REGISTERED

P = ParamSpec("P")
R = TypeVar("R")

_chosen = contextvars.ContextVar[Runner | None]("sparse_runner", default=None)


@contextlib.contextmanager
def run_by(runner: Runner | None) -> Iterator[None]:
    """Meanwhile, in this thread. None stands for the usual choice."""
    token = _chosen.set(runner)
    try:
        yield
    finally:
        _chosen.reset(token)


def _current() -> Runner:
    if (chosen := _chosen.get()) is not None:
        return chosen
    is_watched = private.dispatch_modes() or private.is_profiling()
    return REGISTERED if is_watched and not private.has_transforms() else DIRECT


def with_runner(operation: Callable[Concatenate[Runner, P], R]) -> Callable[P, R]:
    @private.eager
    def eagerly(*arguments: P.args, **named: P.kwargs) -> R:
        return _current().enter(operation, *arguments, **named)

    @functools.wraps(operation)
    def call(*arguments: P.args, **named: P.kwargs) -> R:
        if is_compiling():
            return operation(REGISTERED, *arguments, **named)
        return eagerly(*arguments, **named)

    return call
