"""Pictures of a run: ratios against their targets, each sweep's times, and the README's plot."""

from __future__ import annotations

import io
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from benchmarks.measure import Result
from benchmarks.workloads.pruned import PrunedLayer

_COLOURS = {"goal": "tab:green", "must": "tab:blue", "no": "tab:red", "-": "tab:gray"}
_GREY = "#777d85"  # about as far from white as from a dark page
DENSE: dict[str, Any] = {"color": _GREY, "linestyle": "--"}
_ON_ANY_BACKGROUND = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "grid.color"], _GREY),
    **dict.fromkeys(["xtick.color", "ytick.color"], _GREY),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right"], False),
    "lines.markersize": 4,
    "svg.fonttype": "none",  # text, not outlines, keeps the file small
    "svg.hashsalt": "skimconv",  # the same results give the same file
}

_Curves = dict[str, list[tuple[float, Result]]]


def draw(results: Sequence[Result]) -> dict[str, Figure]:
    """Every figure that these results support, by name."""
    listed = [result for result in results if not result.case.group]
    figures = {"ratios": _ratios(listed)} if listed else {}
    for (row, axis), curves in _sweeps(results).items():
        figures[f"{row}-{axis.split()[0]}"] = _sweep(row, axis, curves)
    return figures


def headline(results: Sequence[Result]) -> str | None:
    """The README's plot as SVG, or None without both M3's and P2's sweep."""
    sweeps = _sweeps(results)
    masked = sweeps.get(("M3", "density (%)"))
    if not masked or ("P2", "zeros (%)") not in sweeps:
        return None

    def draw_both(figure: Figure) -> None:
        left, right = figure.subplots(ncols=2)
        _time_against_share(left, masked)
        _speed_up_against_zeros(right, results)
        for axes in left, right:
            axes.set_ylim(bottom=0)
            axes.grid(alpha=0.25)
            axes.legend(frameon=False, fontsize="small")

    return small_svg(draw_both, (9, 3.3))


def small_svg(draw_on: Callable[[Figure], None], inches: tuple[float, float]) -> str:
    """A plot for the docs, which reads on a light page and on a dark one."""
    with matplotlib.rc_context(_ON_ANY_BACKGROUND):
        figure = Figure(figsize=inches, layout="constrained")
        draw_on(figure)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None})
    # Neither indentation nor a hundredth of a point shows.
    return re.sub(r"(?m)^ +| +$|(?<=\.\d\d)\d+", "", svg.getvalue())


def _time_against_share(axes: Axes, curves: _Curves) -> None:
    dense = defaultdict(list)
    for name, points in curves.items():
        values, ours, peer = _times(points)
        axes.plot(values, ours, marker="o", label=name)
        for value, ms in zip(values, peer, strict=True):
            dense[value].append(ms)
    values = sorted(dense)
    medians = [statistics.median(dense[value]) for value in values]
    axes.plot(values, medians, label="dense PyTorch", **DENSE)
    axes.set(title="A masked 3 x 3 layer at 720p", xlabel="active pixels (%)", ylabel="ms")


def _speed_up_against_zeros(axes: Axes, results: Sequence[Result]) -> None:
    """Geometric means over the layers. The levels that have targets complete the sweep."""
    ratios: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        if isinstance(pruned := result.case.workload, PrunedLayer) and not pruned.backward:
            ratios[pruned.layer.batch][pruned.percent_zeros].append(result.ratio)
    for batch, levels in sorted(ratios.items()):
        zeros = sorted(levels)
        gains = [statistics.geometric_mean(levels[level]) for level in zeros]
        axes.plot(zeros, gains, marker="o", label=f"batch {batch}")
    axes.axhline(1, label="dense PyTorch", **DENSE)
    axes.set(title="Pruned 3 x 3 layers of ResNet-50", xlabel="zeros (%)", ylabel="speed-up")


def _sweeps(results: Sequence[Result]) -> dict[tuple[str, str], _Curves]:
    """By row and axis."""
    sweeps: dict[tuple[str, str], _Curves] = defaultdict(lambda: defaultdict(list))
    for result in results:
        if point := result.case.point:
            sweeps[result.case.row, point.axis][point.curve].append((point.value, result))
    return sweeps


def _times(points: list[tuple[float, Result]]) -> tuple[list[float], list[float], list[float]]:
    """The values along the axis, our milliseconds and the peer's."""
    return (
        [value for value, _ in points],
        [result.ours.median * 1e3 for _, result in points],
        [result.peer.median * 1e3 for _, result in points],
    )


def _ratios(results: Sequence[Result]) -> Figure:
    figure = Figure(figsize=(10, 1.4 + 0.26 * len(results)), layout="constrained")
    axes = figure.subplots()
    names = [f"{result.case.name}  ({result.ratio:.2f})" for result in results]
    # Bars start at 1, so that a case slower than its peer points left.
    gains = [result.ratio - 1 for result in results]
    lines = range(len(results))
    colours = [_COLOURS[result.met] for result in results]
    axes.barh(lines, gains, left=1, color=colours, tick_label=names)
    musts = [result.case.must for result in results]
    goals = [result.case.goal for result in results]
    for label, marker, targets in (("must", "|", musts), ("goal", "x", goals)):
        ratios = [target.ratio if target and target.ratio else float("nan") for target in targets]
        axes.scatter(ratios, lines, marker=marker, color="black", s=70, label=label)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.set(xscale="log", xlabel="peer's time / ours (green: goal met, blue: must, red: neither)")
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(loc="outside upper right", ncols=2)
    return figure


def _sweep(row: str, axis: str, curves: _Curves) -> Figure:
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        values, ours, peer = _times(points)
        (line,) = axes.plot(values, ours, marker="o", label=name)
        axes.plot(values, peer, marker="x", linestyle="--", color=line.get_color())
    axes.set(title=f"{row}: skimconv (solid) and its peer (dashed)", xlabel=axis, ylabel="ms")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    return figure
