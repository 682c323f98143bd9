"""Pictures of a run: ratios against their targets, and each sweep's times."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from benchmarks.measure import Result

_COLOURS = {"goal": "tab:green", "must": "tab:blue", "no": "tab:red", "-": "tab:gray"}

_Curves = dict[str, list[tuple[float, Result]]]


def draw(results: Sequence[Result]) -> dict[str, Figure]:
    """Every figure that these results support, by name."""
    sweeps: dict[tuple[str, str], _Curves] = defaultdict(lambda: defaultdict(list))
    for result in results:
        if point := result.case.point:
            sweeps[result.case.row, point.axis][point.curve].append((point.value, result))
    figures = {"ratios": _ratios(results)} if results else {}
    for (row, axis), curves in sweeps.items():
        figures[f"{row}-{axis.split()[0]}"] = _sweep(row, axis, curves)
    return figures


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
        values = [value for value, _ in points]
        ours = [result.ours.median * 1e3 for _, result in points]
        peer = [result.peer.median * 1e3 for _, result in points]
        (line,) = axes.plot(values, ours, marker="o", label=name)
        axes.plot(values, peer, marker="x", linestyle="--", color=line.get_color())
    axes.set(title=f"{row}: skimconv (solid) and its peer (dashed)", xlabel=axis, ylabel="ms")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    return figure
