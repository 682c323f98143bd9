"""The demo's picture: the input, the mask, and time against density."""

from typing import TYPE_CHECKING

from skimconv.cli.demo.masked import LAYER, Comparison, Sweep
from skimconv.cli.demo.scene import Scene

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def draw(scene: Scene, comparison: Comparison, sweep: Sweep) -> "Figure":
    from matplotlib.figure import Figure  # Without pyplot, no screen or GUI toolkit is needed.

    figure = Figure(figsize=(15, 4.6), layout="constrained")
    title = f"Input: {scene.source}. Mask: {scene.rule}."
    figure.suptitle(title.replace("$", r"\$"), wrap=True)  # A file's name is not a formula.
    picture, mask, times = figure.subplots(1, 3)

    picture.imshow(scene.picture.permute(1, 2, 0).numpy())
    picture.set_title("Input")
    picture.set_axis_off()

    mask.imshow(scene.mask.numpy(), cmap="gray", vmin=0, vmax=1)
    mask.set_title(f"Mask: {scene.density:.1%} active, in white")
    mask.set_axis_off()

    _draw_times(times, scene.density, comparison, sweep)
    return figure


def _draw_times(axes: "Axes", density: float, comparison: Comparison, sweep: Sweep) -> None:
    axes.axhline(sweep.dense_seconds * 1e3, color="0.3", linestyle="--", label="PyTorch, dense")
    for kind, curve in sweep.curves.items():
        percents = [share * 100 for share, _ in curve]
        milliseconds = [seconds * 1e3 for _, seconds in curve]
        axes.plot(percents, milliseconds, marker=".", label=f"skimconv, {kind}")
    speed_up = comparison.dense_seconds / comparison.reused_seconds
    label = f"skimconv, this mask: {speed_up:.1f}x"
    axes.plot(density * 100, comparison.reused_seconds * 1e3, "r*", markersize=14, label=label)

    axes.set_title(LAYER, fontsize="medium")
    axes.set_xlabel("Active positions, %")
    axes.set_ylabel("Time, ms (skimconv into out=)")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
