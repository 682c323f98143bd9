"""A sweep as a figure."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from skimconv.models.sweeping.report import Setting, Sweep


def draw(sweep: Sweep) -> Figure:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plot needs Matplotlib, from skimconv's 'plot' extra") from error
    shown = sweep._fastest_allowed() or min(
        sweep.settings, key=lambda each: (math.isnan(each.error), each.error)
    )
    panels = 1 if shown._picture is None else 2
    figure = Figure(figsize=(6.5 * panels, 4.8), layout="constrained")
    _draw_trade(figure.add_subplot(1, panels, 1), sweep)
    if shown._picture is not None:
        _draw_work(figure.add_subplot(1, panels, 2), sweep, shown)
    return figure


def _draw_trade(axes: Axes, sweep: Sweep) -> None:
    for threshold, group in itertools.groupby(sweep.settings, lambda each: each.threshold):
        settings = [each for each in group if math.isfinite(each.error)]
        errors, gains = [each.error for each in settings], [each.speed_up for each in settings]
        axes.plot(errors, gains, marker="o", label=f"threshold {sweep._threshold_label(threshold)}")
        for each in settings:
            place, text = (each.error, each.speed_up), f"{each.tolerance:.4g}"
            axes.annotate(text, place, (5, 5), textcoords="offset points", fontsize=8)
    axes.axhline(1, color="0.3", linestyle="--", label="optimize")
    axes.axvline(sweep.max_error, color="0.3", linestyle=":", label="error limit")
    if best := sweep.recommended:
        axes.plot(best.error, best.speed_up, "r*", markersize=16, label="recommended")
    axes.set(xlabel="Mean error", ylabel="Speed-up over optimize")
    axes.set_title("Each point is labelled with its tolerance", fontsize="medium")
    axes.margins(0.08)
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.grid(alpha=0.3)
    axes.legend()


def _draw_work(axes: Axes, sweep: Sweep, setting: Setting) -> None:
    from matplotlib.colors import LinearSegmentedColormap

    assert setting._picture is not None
    number, frame, work = setting._picture
    aspect = 1.0 if len(frame) > 1 else frame.shape[1] / 4  # a signal has one row
    axes.imshow(frame.numpy(), cmap="gray", aspect=aspect)
    tint = LinearSegmentedColormap.from_list("work", [(1, 0.6, 0, 0), (1, 0, 0, 0.7)])
    overlay = axes.imshow(100 * work.numpy(), cmap=tint, vmin=0, vmax=100, aspect=aspect)
    axes.figure.colorbar(overlay, ax=axes, shrink=0.6, label="Multiply-adds done, %")
    axes.set_title(
        f"Recomputed in frame {sweep._first_frame + number}, at threshold "
        f"{sweep._threshold_label(setting.threshold)} and tolerance {setting.tolerance:.4g}",
        fontsize="medium",
    )
    axes.set_axis_off()
