"""The lines that open a report: where the time goes, what PyTorch runs, what stops skipping."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from skimconv.models.profiling.grouping import main_operation, seconds_of

if TYPE_CHECKING:
    from skimconv.models.profiling.report import Layer, Profile

_KINDS = {
    "gather": "dense weights",
    "pruned": "pruned weights",
    "pool": "pooling",
    "resample": "resampling",
    "norm": "normalisation",
    "hold": "held frames",
    "torch": "PyTorch",
}
_IN_FULL = re.compile(r"in full (before|after) (.+)")
_GLOBAL = "global or unknown operation"
_LISTED = 3


def overview(report: Profile) -> str:
    layers = report.layers
    slowest = sorted(layers, key=lambda layer: -layer.seconds)[:_LISTED]
    lines = {
        "Whole call": f"{_ms(report.seconds)}, against {_ms(report.dense_seconds)} in PyTorch",
        "Time goes to": _shares(report),
        "Slowest": ", ".join(f"{layer.name} {_ms(layer.seconds)}" for layer in slowest),
        "Runs in PyTorch": _in_pytorch([layer for layer in layers if layer.route == "torch"]),
        "Stops skipping": _stoppers(layers),
    }
    return "\n".join(f"{label}: {text or 'nothing'}" for label, text in lines.items())


def _shares(report: Profile) -> str:
    kinds = _by(lambda layer: _KINDS.get(layer.route, layer.route), report.layers)
    seconds = {kind: seconds_of(layers) for kind, layers in kinds.items()}
    if "sparse" in seconds:
        seconds["neighbour maps"] = sum(layer.map_seconds for layer in report.layers)
        seconds["sparse products"] = seconds.pop("sparse") - seconds["neighbour maps"]
    seconds["masks and copies"] = report.handling_seconds
    total = sum(seconds.values())
    ranked = sorted(seconds.items(), key=lambda item: -item[1])
    return ", ".join(f"{kind} {each / total:.0%}" for kind, each in ranked if each > total / 200)


def _in_pytorch(layers: Sequence[Layer]) -> str:
    def what(layer: Layer) -> str:
        is_uncaptured = layer.reason.startswith("not captured")
        return f"{layer.name}, {layer.reason}" if is_uncaptured else main_operation(layer)

    operations = _by(what, layers).items()
    return _first_few([f"{operation} ({_cost(each)})" for operation, each in operations], ", ")


def _stoppers(layers: Sequence[Layer]) -> str:
    def cause(layer: Layer) -> str:
        found = _IN_FULL.search(layer.reason)
        return f"{found[2]} runs the layers {found[1]} it in full" if found else ""

    if causes := [f"{why} ({_cost(each)})" for why, each in _by(cause, layers).items() if why]:
        return _first_few(causes, "; ")
    unknown = _by(main_operation, [layer for layer in layers if _GLOBAL in layer.reason])
    return f"global or unknown operations: {_first_few([*unknown], ', ')}" if unknown else ""


def _by(key: Callable[[Layer], str], layers: Iterable[Layer]) -> dict[str, list[Layer]]:
    """Slowest first."""
    groups: dict[str, list[Layer]] = {}
    for layer in layers:
        groups.setdefault(key(layer), []).append(layer)
    return dict(sorted(groups.items(), key=lambda item: -seconds_of(item[1])))


def _first_few(items: Sequence[str], separator: str) -> str:
    others = len(items) - _LISTED
    return separator.join(items[:_LISTED]) + (f" and {others} more" if others > 0 else "")


def _cost(layers: Sequence[Layer]) -> str:
    return f"{len(layers)} layer{'s' * (len(layers) > 1)}, {_ms(seconds_of(layers))}"


def _ms(seconds: float) -> str:
    return f"{1e3 * seconds:.2f} ms"
