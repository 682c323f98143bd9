"""What a profile learns of each sparse layer in one call."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from skimconv.ops.sparse.links import SiteLink


@dataclass
class Entry:
    operations: list[str]
    path: str | None = None  # of its weight
    link: SiteLink | None = None
    pairs: int = 0
    taps: int = 0
    weights: int = 0  # that the kernel multiplies by, over all taps
    dense_weights: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: {"maps": 0.0, "products": 0.0})


@dataclass
class Log:
    now: Callable[[], float]
    entries: list[Entry] = field(default_factory=list)

    @contextlib.contextmanager
    def timing(self, entry: Entry, part: str) -> Iterator[None]:
        started = self.now()
        yield
        entry.seconds[part] += self.now() - started
