"""The rows of a profile for layers on sparse input."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from skimconv.backends import backend
from skimconv.models.profiling.report import Layer
from skimconv.models.sparse.fusing import Fusing
from skimconv.models.sparse.log import Entry, Log


class SparseTimes:
    """Logs of several calls. Each finds its maps anew, as a call on new sites does."""

    def __init__(self, fusing: Fusing, now: Callable[[], float]) -> None:
        self._fusing, self._now = fusing, now
        self._ours: list[list[Entry]] = []
        self._plain: list[list[Entry]] = []

    def ours(self, call: Callable[[], Any]) -> None:
        self._ours.append(self.logged(call))

    def in_pytorch(self, call: Callable[[], Any]) -> None:
        """With gather and `index_add_`, since the dense grid may not fit any memory."""
        with backend("torch"), self._fusing.running():
            self._plain.append(self.logged(call))

    def logged(self, call: Callable[[], Any]) -> list[Entry]:
        """Afterwards the maps that it used are forgotten."""
        log = self._fusing.log = Log(self._now)
        try:
            call()
        finally:
            self._fusing.log = None
        for link in (each.link for each in log.entries if each.link):
            link.source.cache.clear()
            link.target.cache.clear()
        return log.entries

    def layers(self) -> list[Layer]:
        seen, layers = Counter[str](), []
        for number, entry in enumerate(self._ours[-1]):
            name = (entry.path or "").rpartition(".")[0] or entry.path or entry.operations[0]
            seen[name] += 1
            name = f"{name}_{seen[name] - 1}" if seen[name] > 1 else name
            maps, products = (_median(self._ours, number, part) for part in entry.seconds)
            plain = sum(_median(self._plain, number, part) for part in entry.seconds)
            layers.append(_described(entry, name, maps, products, plain))
        return layers


def _median(logs: Sequence[Sequence[Entry]], number: int, part: str) -> float:
    times = [log[number].seconds[part] for log in logs if number < len(log)]
    return statistics.median(times or [0.0])


def _described(entry: Entry, name: str, maps: float, products: float, plain: float) -> Layer:
    assert entry.link is not None
    source, target, geometry, *_ = entry.link
    narrow = source if geometry.transposed else target
    done = entry.pairs * entry.weights // max(entry.taps, 1)
    return Layer(
        name=name,
        operations=tuple(entry.operations),
        route="sparse",
        reason="sparse input",
        density=entry.weights / entry.dense_weights if entry.dense_weights else None,
        computed=len(target) / max(math.prod(target.grid), 1),
        multiply_adds=done,
        skipped_multiply_adds=max(math.prod(narrow.grid) * entry.dense_weights - done, 0),
        seconds=maps + products,
        dense_seconds=plain,
        sites=len(target),
        pairs=entry.pairs,
        map_seconds=maps,
    )
