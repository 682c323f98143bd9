"""Keeps the launchers' plans, so that a warm call only looks one up."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from skimconv.jit import threads
from skimconv.jit.target import Target, current_target

P = ParamSpec("P")
R = TypeVar("R")


def planned(make: Callable[P, R], most: int = 256) -> Callable[P, R]:
    """Remember a plan by its hashable arguments, the target and the number of threads."""

    @functools.lru_cache(maxsize=most)
    def remembered(_target: Target, _threads: int, *arguments: Any) -> R:
        return make(*arguments)  # type: ignore[call-arg]

    @functools.wraps(make)
    def look_up(*arguments: P.args, **_: P.kwargs) -> R:
        return remembered(current_target(), threads.count(), *arguments)

    return look_up
