"""Traces as plain data in a file, and back. Nothing in a file is trusted."""

from typing import Any, TypeVar

T = TypeVar("T")


def typed(found: Any, kind: type[T], what: str) -> T:
    """For what a file says. Unlike `isinstance`, this tells True from 1."""
    if type(found) is not kind:
        raise ValueError(f"{what} is a {type(found).__name__}, but must be a {kind.__name__}")
    return found


def fields(found: Any, what: str, **kinds: type) -> list[Any]:
    """Those of a dictionary that has exactly these."""
    if typed(found, dict, what).keys() != kinds.keys():
        raise ValueError(f"{what} has {[*found][:20]}, but must have {[*kinds]}")
    return [typed(found[name], kind, f"{name} of {what}") for name, kind in kinds.items()]
