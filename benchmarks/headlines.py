"""The tables of docs/performance.md: a few results, in a user's words."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from benchmarks import pages
from benchmarks.measure import Result, means
from benchmarks.report import Line
from benchmarks.rows import select
from benchmarks.saved import Saved


class Headline(NamedTuple):
    """Stands for the cases of `row` that have `keyword` in their names."""

    work: str
    row: str
    keyword: str = ""
    peer: str = "PyTorch"


_BEST = "The best dense runtime"
_SPCONV = "spconv on the CPU"
_IN_INT8, _IN_BFLOAT16 = f"{_BEST} in int8", f"{_BEST} in bfloat16"

LAYERS = [
    Headline("Masked 720p layer into `out`, 10% active in blocks", "M1", "blocks"),
    Headline("The same, 10% active as scattered pixels", "M1", "scattered"),
    Headline("The same in blocks, with a fresh output", "M2"),
    Headline("Masked 720p layer, 10% active, with gradients", "M5"),
    Headline("ResNet-50's 3 x 3 layers, 70% zeros", "P2", "70% zeros"),
    Headline("The same, 90% zeros", "P1"),
    Headline("The same, 98% zeros", "P2", "98% zeros"),
    Headline("MobileNetV1's depthwise layers, batch 1 to 80, with gradients", "D1"),
    Headline("Depthwise 7 x 7, with gradients", "D2", "kernel 7"),
    Headline("Depthwise 31 x 31, with gradients", "D2", "kernel 31"),
    Headline("Dense layers in 4-D to 6-D", "N1", peer="One `conv3d` for each kernel slice"),
    Headline("4-D pooling, with gradients", "N3", peer="Pooling twice in 2-D"),
    Headline("Gather, convolve and scatter blocks, 10% active", "B1"),
]

MODELS = [
    Headline("`Masked`: five layers at 720p, 10% active", "G1", "10%", _BEST),
    Headline("`Masked`: the same, all active", "G1", "all active", _BEST),
    Headline("`Stream`: five layers, fixed camera", "G3", "indoor", _BEST),
    Headline("`Stream`: the same, moving camera", "G3", "dashcam", _BEST),
    Headline("`optimize`: ResNet-50, 90% zeros, batch 1 and 16", "G4", peer=_BEST),
    Headline("`optimize`: dense MobileNetV2, batch 1", "G5", peer=_BEST),
    Headline("`optimize`: int8 ResNet-50, dense", "Q1", "50, dense", _IN_INT8),
    Headline("`optimize`: the same, 90% scattered zeros", "Q1", "50, 90% scattered", _IN_INT8),
    Headline("`optimize`: the same, 90% zeros in runs of four", "Q1", "50, 90% zeros", _IN_INT8),
    Headline("`optimize`: bfloat16 ResNet-50, dense", "Q2", "dense", _IN_BFLOAT16),
    Headline("`optimize`: bfloat16 ResNet-50, 90% zeros", "Q2", "90%", _IN_BFLOAT16),
    Headline("`convert`: a training step of MobileNetV1 or ConvNeXt-T", "D5"),
    Headline("`SparseTensor`: SECOND's backbone on a LiDAR scan", "S1", "as written", _SPCONV),
    Headline("`optimize`: the same", "S1", "under optimize", _SPCONV),
]

FIRST_CALLS = [
    Headline("Masked 720p layer into `out`", "M1"),
    Headline("The same with a fresh output, whose pages later calls reuse", "M2"),
    Headline("The same with gradients", "M5"),
    Headline("Pruned layer of 512 channels, with packing its pattern", "P1", "512 on"),
    Headline("`optimize` of ResNet-50, with its capture", "G4", "batch 1,"),
]


def _speed(headline: Headline, results: Sequence[Result]) -> Line:
    ratios = [each.ratio for each in means(results) or results]
    _, bracket, missing = results[0].case.label.partition(" (missing: ")
    return {"Times as fast": _span(ratios, ".1f"), "Than": headline.peer + bracket + missing}


def _first_call(_: Headline, results: Sequence[Result]) -> Line | None:
    probes = [result.probe for result in results if result.probe]
    if len(probes) < len(results):
        return None
    megabytes = [p.warm.extra_bytes / 1e6 for p in probes if p.warm.extra_bytes is not None]
    return {
        "Empty kernel cache, s": _span((probe.cold.setup_seconds for probe in probes), ".2f"),
        "Warm cache, s": _span((probe.warm.setup_seconds for probe in probes), ".2f"),
        "Peak MB": _span(megabytes, ".0f") or "-",
    }


def _span(values: Iterable[float], spec: str) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(end, spec) for end in ordered[:1] + ordered[-1:]))


_TABLES: dict[str, tuple[list[Headline], Callable[[Headline, Sequence[Result]], Line | None]]] = {
    "layers": (LAYERS, _speed),
    "models": (MODELS, _speed),
    "first calls": (FIRST_CALLS, _first_call),
}


def rewrite(page: str, saved: Saved | None) -> str:
    """A line changes only if all of its cases have a new result."""

    def write(words: list[str], before: list[Line]) -> str | None:
        if (name := " ".join(words)) not in _TABLES:
            raise ValueError(f"a table is marked {name!r}, but must be one of {list(_TABLES)}")
        if not saved:
            return None
        headlines, figures = _TABLES[name]
        old, new = {line["Work"]: line for line in before}, {}
        for headline in headlines:
            cases = select(saved.cases, [headline.row], headline.keyword)
            results = saved.of(cases)
            if len(results) == len(cases) and (cells := figures(headline, results)):
                new[headline.work] = {"Work": headline.work, **cells, "Machine": saved.where(cases)}
        if not new:
            return None
        headings = [heading for heading in next(iter(new.values())) if heading != "Machine"]
        lines = old | new
        return pages.captioned(headings, [lines[h.work] for h in headlines if h.work in lines])

    return pages.rewrite(page, write)
