"""Keeps what was expensive to make, within a bound."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Cache(dict[K, V]):
    """A dictionary that forgets its oldest entries. A warm call reads it with plain `get`.

    Threads may share one: at worst, two of them make the same value.
    """

    def __init__(self, most: int, before_forgetting: Callable[[], object] = lambda: None) -> None:
        self._most, self._before_forgetting = most, before_forgetting

    def put(self, key: K, value: V) -> V:
        """As the newest entry."""
        self.pop(key, None)
        self[key] = value
        if len(self) > self._most:
            self._before_forgetting()
            keys = list(self)
            for oldest in keys[: len(keys) - self._most + max(self._most // 8 - 1, 0)]:
                self.pop(oldest, None)
        return value

    def setdefault(self, key: K, value: V, /) -> V:
        return self[key] if key in self else self.put(key, value)

    def obtain(self, key: K, make: Callable[[], V]) -> V:
        found = self.get(key)
        return self.put(key, make()) if found is None else found


class lazy(Generic[V]):  # noqa: N801
    """`functools.cached_property` without its lock, which a forked child could inherit held."""

    def __init__(self, make: Callable[[Any], V]) -> None:
        self._make = make

    def __get__(self, owner: object, kind: type | None = None) -> V:
        if owner is None:
            return self  # type: ignore[return-value]
        value = vars(owner)[self._make.__name__] = self._make(owner)
        return value
