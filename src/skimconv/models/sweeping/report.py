"""What `Stream.sweep` returns, and what it recommends."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from skimconv.models.sweeping.plot import draw
from skimconv.models.sweeping.work import Picture
from skimconv.models.text import plain_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import Group
    from rich.table import Table

# A smaller gain is within the noise of timing, and repays neither the error nor the memory.
_LEAST_SPEED_UP = 1.05


@dataclass(frozen=True)
class Setting:
    """Its figures are means over all frames but the first."""

    threshold: float
    tolerance: float
    seconds: float
    speed_up: float  # over `optimize`
    work: float | None  # the share of the captured convolutions' multiply-adds, if there are any
    error: float
    worst_error: float  # of any one frame
    _picture: Picture | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Sweep:
    """A stream at several settings, against `optimize` on the true frames."""

    settings: tuple[Setting, ...]
    optimize_seconds: float
    max_error: float
    frames: int
    _other_arguments: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    # Where these are known: the pixels' range in the frames' units, and the place in the video.
    _pixel_range: float | None = field(default=None, repr=False)
    _first_frame: int = field(default=0, repr=False)

    @property
    def recommended(self) -> Setting | None:
        """The fastest within `max_error`, or None if `optimize` is the better choice."""
        best = self._fastest_allowed()
        return best if best and best.speed_up >= _LEAST_SPEED_UP else None

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Speed-up against error, and what was recomputed; saved to `path` if one is given."""
        figure = draw(self)
        if path is not None:
            figure.savefig(path)
        return figure

    def __rich__(self) -> Group:
        from rich.console import Group
        from rich.text import Text

        return Group(self._table(), Text(self._verdict()), Text(self._code()))

    def __str__(self) -> str:
        return "\n".join([plain_text(self._table()), self._verdict(), self._code()])

    def _fastest_allowed(self) -> Setting | None:
        allowed = (each for each in self.settings if each.error <= self.max_error)
        return min(allowed, key=lambda each: each.seconds, default=None)

    def _threshold_label(self, threshold: float) -> str:
        if self._pixel_range is None:
            return f"{threshold:.4g}"
        return f"{100 * threshold / self._pixel_range:.3g}%"

    def _table(self) -> Table:
        from rich import box
        from rich.table import Table

        caption = f"Means over the {self.frames - 1} frames after the first."
        table = Table(box=box.SIMPLE_HEAD, caption=caption, caption_justify="left", pad_edge=False)
        for heading in "Threshold", "Tolerance", "ms", "Speed-up", "Work", "Error", "Worst", "":
            table.add_column(heading, justify="right")
        table.add_row("optimize", "", f"{1e3 * self.optimize_seconds:.2f}", "1.00x", "100%")
        recommended = self.recommended
        for each in self.settings:
            table.add_row(
                self._threshold_label(each.threshold),
                f"{each.tolerance:.4g}",
                f"{1e3 * each.seconds:.2f}",
                f"{each.speed_up:.2f}x",
                "" if each.work is None else f"{each.work:.0%}",
                f"{each.error:.3g}",
                f"{each.worst_error:.3g}",
                "*" if each is recommended else "",
                style="bold" if each is recommended else None,
            )
        return table

    def _verdict(self) -> str:
        best, limit = self._fastest_allowed(), f"a mean error of at most {self.max_error:g}"
        if best is None:
            return f"optimize is the better choice: no setting has {limit}."
        speed = f"runs at {best.speed_up:.2f}x the speed of optimize"
        if self.recommended is None:
            return f"optimize is the better choice: the fastest setting with {limit} {speed}."
        return f"Recommended (*): the fastest setting with {limit}, which {speed}."

    def _code(self) -> str:
        """The recommendation, as a line of Python."""
        if best := self.recommended:
            call, named = "stream = sc.Stream", dict(self._other_arguments)
            named = {"threshold": best.threshold, "tolerance": best.tolerance} | named
        else:
            call = "fast = sc.optimize"
            named = {k: v for k, v in self._other_arguments.items() if k != "layer_thresholds"}
        return f"{call}({', '.join(['model', *(f'{k}={v!r}' for k, v in named.items())])})"
