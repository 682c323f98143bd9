"""Hundreds of layers as a few dozen rows, by the modules that they belong to."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from skimconv.models.profiling.report import Layer

MOST_ROWS = 40
_MOST_SIBLINGS, _RUNS = 24, 8  # more siblings than that are cut into runs of neighbours
_LISTED_OPERATIONS = 3


class _Group(NamedTuple):
    name: str
    layers: list[Layer]


def rows_of(layers: Sequence[Layer], *, every_layer: bool) -> list[Layer]:
    """Modules are opened while there is room, slowest first. A closed one is a row of sums."""
    if every_layer or len(layers) <= MOST_ROWS:
        return list(layers)
    groups = [_Group(_shared_path(layers), list(layers))]
    while True:
        for number in sorted(range(len(groups)), key=lambda n: -seconds_of(groups[n].layers)):
            parts = _parts(groups[number].layers)
            if 1 < len(parts) <= MOST_ROWS - len(groups) + 1:
                groups[number : number + 1] = parts
                break
        else:
            return [_summed(*group) for group in groups]


def seconds_of(layers: Sequence[Layer]) -> float:
    return sum(layer.seconds for layer in layers)


def main_operation(layer: Layer) -> str:
    return layer.operations[0] if layer.operations else layer.route


def _shared_path(layers: Sequence[Layer]) -> str:
    levels = zip(*(layer.name.split(".") for layer in layers), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return ".".join(names[0] for names in shared)


def _parts(layers: list[Layer]) -> list[_Group]:
    path = _shared_path(layers)
    depth = len(path.split(".")) if path else 0
    children: dict[str, list[Layer]] = {}
    for layer in layers:
        children.setdefault(".".join(layer.name.split(".")[: depth + 1]), []).append(layer)
    parts = [_Group(_shared_path(each), each) for each in children.values()]
    if len(parts) <= _MOST_SIBLINGS:
        return parts
    length = math.ceil(len(parts) / _RUNS)
    return [_joined(parts[start : start + length]) for start in range(0, len(parts), length)]


def _joined(run: list[_Group]) -> _Group:
    name = " to ".join(dict.fromkeys([run[0].name, run[-1].name]))
    return _Group(name, [layer for part in run for layer in part.layers])


def _summed(name: str, layers: list[Layer]) -> Layer:
    if len(layers) == 1:
        return layers[0]
    counts = Counter(map(main_operation, layers)).most_common()
    operations = [f"{count} {operation}" for operation, count in counts[:_LISTED_OPERATIONS]]
    if others := sum(count for _, count in counts[_LISTED_OPERATIONS:]):
        operations.append(f"{others} more")
    slowest_first = sorted(layers, key=lambda layer: -layer.seconds)
    # Shares are weighted by the multiply-adds of the dense layers, where there are any.
    work = [(each, each.multiply_adds + each.skipped_multiply_adds) for each in layers]
    whole = sum(count for _, count in work)
    density, computed = None, sum(each.computed for each in layers) / len(layers)
    if whole:
        density = sum((each.density or 0) * count for each, count in work) / whole
        computed = sum(each.computed * count for each, count in work) / whole
    sparse = [each for each in layers if each.sites is not None]
    return replace(
        layers[0],
        name=f"{name} ({len(layers)} layers)".lstrip(),
        operations=(", ".join(operations),),
        route=", ".join(dict.fromkeys(each.route for each in slowest_first)),
        algorithm="",
        reason=layers[0].reason if len({each.reason for each in layers}) == 1 else "",
        density=density,
        computed=computed,
        multiply_adds=sum(each.multiply_adds for each in layers),
        skipped_multiply_adds=sum(each.skipped_multiply_adds for each in layers),
        sites=max(each.sites or 0 for each in sparse) if sparse else None,
        pairs=sum(each.pairs or 0 for each in sparse) if sparse else None,
        map_seconds=sum(each.map_seconds for each in layers),
        seconds=seconds_of(layers),
        dense_seconds=sum(each.dense_seconds for each in layers),
    )
