"""The demo's picture: the input, the mask, and time against density."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from skimconv.cli.demo.masked import LAYER, Comparison, Sweep
from skimconv.cli.demo.scene import Scene
from skimconv.cli.errors import CommandError, reason
from skimconv.cli.extras import require_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".pdf", ".svg")


def check_destination(path: Path, source: Path | None) -> None:
    """Raise now if saving would fail after the work, or would overwrite the demo's input."""
    require_extra("plot")
    with _errors_of_writing(path):
        if path.suffix.lower() not in _SUFFIXES:
            raise ValueError(f"its suffix must be one of {', '.join(_SUFFIXES)}")
        if path.exists():
            if not path.is_file():
                raise ValueError("it is not a regular file")
            if source and source.exists() and path.samefile(source):
                raise ValueError("it is the input file")
            if not os.access(path, os.W_OK):
                raise ValueError("the file is read-only")
        with _staged(path.resolve()) as trial:
            trial.touch()


def save(figure: "Figure", path: Path) -> None:
    """Write the whole picture, or leave what was there."""
    with _errors_of_writing(path), _staged(path.resolve()) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=120)
        draft.replace(path.resolve())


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


@contextmanager
def _staged(path: Path) -> Iterator[Path]:
    """A temporary name on the same file system, from which a rename to `path` is atomic."""
    with tempfile.TemporaryDirectory(prefix=".skimconv-", dir=path.parent) as folder:
        yield Path(folder, path.name)


@contextmanager
def _errors_of_writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot write the plot to {path}: {reason(error)}") from error
