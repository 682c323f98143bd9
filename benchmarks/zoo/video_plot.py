"""Z3's plot: speed-up against kept detections."""

from __future__ import annotations

from functools import partial

from matplotlib.figure import Figure

from benchmarks.plots import DENSE, small_svg
from benchmarks.zoo.video import VideoOutcome


def speed_against_detections(outcome: VideoOutcome, title: str) -> str:
    """As SVG."""
    return small_svg(partial(_draw, outcome, title), (6, 3.6))


def _draw(outcome: VideoOutcome, title: str, figure: Figure) -> None:
    axes = figure.subplots()
    points = {
        each.tolerance: (100 * each.agreement.share, outcome.speed_up(each))
        for each in sorted(outcome.settings, key=lambda each: each.tolerance)
        if each.agreement.share is not None
    }
    kept, speed_ups = [x for x, _ in points.values()], [y for _, y in points.values()]
    axes.plot(kept, speed_ups, "o-", label="sc.Stream, by tolerance")
    for tolerance, point in points.items():
        axes.annotate(f"{tolerance:g}", point, (6, 3), textcoords="offset points", size="small")
    axes.axhline(1, label="the best dense runtime", **DENSE)
    axes.axvline(100 * outcome.kept_share, color=DENSE["color"], linestyle=":", linewidth=0.8)
    axes.margins(0.1)
    axes.set_ylim(bottom=0)
    axes.set(xlabel=outcome.settings[0].agreement.axis, ylabel="speed-up")
    axes.set_title(title, fontsize="medium")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, fontsize="small")
