"""What `profile` returns, as text, as JSON and as a plot."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from skimconv.models.profiling.grouping import rows_of
from skimconv.models.profiling.overview import overview
from skimconv.models.text import plain_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import Group
    from rich.table import Table


@dataclass(frozen=True)
class Layer:
    """One layer, with all that was fused into it."""

    name: str
    operations: tuple[str, ...]
    route: str
    reason: str
    density: float | None  # the share of non-zero weights
    computed: float  # the share of output positions
    multiply_adds: int
    skipped_multiply_adds: int
    seconds: float
    dense_seconds: float  # of the same operations, unfused, in PyTorch
    algorithm: str = ""  # that ran last; unlike those of routes, their names may change
    # On sparse input: the output's sites, the pairs of sites, and the part of `seconds` for maps.
    sites: int | None = None
    pairs: int | None = None
    map_seconds: float = 0.0


@dataclass(frozen=True)
class Profile:
    """Times are medians. `seconds` and `dense_seconds` are of whole calls, timed on their own."""

    layers: tuple[Layer, ...]
    seconds: float
    dense_seconds: float
    handling_seconds: float  # in a call but in no layer: masks, held frames, checks and outputs
    capture_seconds: float
    compile_seconds: float  # what else the first call took: planning, kernels and fresh memory

    def to_json(self) -> str:
        return json.dumps(self, default=vars, indent=2)

    def overview(self) -> str:
        """A few lines: where the time goes, what runs in PyTorch, and what stops skipping."""
        return overview(self)

    def table(self, *, every_layer: bool = False) -> Table:
        """For `rich`. Many layers are grouped by module, unless `every_layer` is set."""
        from rich import box
        from rich.table import Table
        from rich.text import Text

        rows = rows_of(self.layers, every_layer=every_layer)
        caption = (
            f"Once, in the first call: capture {self.capture_seconds:.2f} s, "
            f"compilation and planning {self.compile_seconds:.2f} s."
        )
        if len(rows) < len(self.layers):
            caption += (
                f"\n{len(self.layers)} layers are grouped by module; "
                "every_layer=True, or --every-layer, lists them all."
            )
        table = Table(box=box.SIMPLE_HEAD, caption=caption, caption_justify="left", pad_edge=False)
        for heading in "Layer", "Operations", "Route", "Why":
            table.add_column(heading, overflow="fold")
        sparse = ["Sites", "Pairs", "Maps ms"] * any(each.sites is not None for each in rows)
        shares = "Density", "Computed"
        for heading in *shares, *sparse, "MMAC done", "MMAC skipped", "ms", "PyTorch ms":
            table.add_column(heading, justify="right")
        for layer in rows:
            table.add_row(
                *map(Text, (layer.name, " + ".join(layer.operations), _how(layer), layer.reason)),
                "" if layer.density is None else f"{layer.density:.0%}",
                f"{layer.computed:.{2 if layer.sites else 0}%}",
                *_of_sites(layer)[: len(sparse)],
                *_work(layer.multiply_adds, layer.skipped_multiply_adds),
                *_milliseconds(layer.seconds, layer.dense_seconds),
            )
        table.add_section()
        table.add_row(
            "Masks and copies", *[""] * (7 + len(sparse)), *_milliseconds(self.handling_seconds)
        )
        done = sum(layer.multiply_adds for layer in self.layers)
        skipped = sum(layer.skipped_multiply_adds for layer in self.layers)
        times = _milliseconds(self.seconds, self.dense_seconds)
        maps = ["", "", *_milliseconds(sum(each.map_seconds for each in rows))][: len(sparse)]
        table.add_row("Whole call", *[""] * 5, *maps, *_work(done, skipped), *times, style="bold")
        return table

    def __rich__(self, *, every_layer: bool = False) -> Group:
        from rich.console import Group
        from rich.text import Text

        return Group(Text(self.overview()), self.table(every_layer=every_layer))

    def text(self, *, every_layer: bool = False) -> str:
        """The overview and the table, as `print` shows them."""
        return plain_text(self.__rich__(every_layer=every_layer))

    __str__ = text

    def plot(
        self, path: str | os.PathLike[str] | None = None, *, every_layer: bool = False
    ) -> Figure:
        """Each row's time beside PyTorch's, saved to `path` if one is given."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError("plot needs Matplotlib, from skimconv's 'plot' extra") from error
        rows = rows_of(self.layers, every_layer=every_layer)
        names = [f"{layer.name}: {layer.route}" for layer in rows] + ["masks and copies"]
        ours = [layer.seconds for layer in rows] + [self.handling_seconds]
        dense = [layer.dense_seconds for layer in rows] + [0.0]
        figure = Figure(figsize=(9, 1.5 + 0.25 * len(names)), layout="constrained")
        axes = figure.subplots()
        bars = ("skimconv", ours, self.seconds, -0.2), ("PyTorch", dense, self.dense_seconds, 0.2)
        for who, times, total, shift in bars:
            places, label = [n + shift for n in range(len(names))], f"{who}: {1e3 * total:.2f} ms"
            axes.barh(places, [1e3 * each for each in times], 0.4, label=label)
        axes.set_yticks(range(len(names)), names, fontsize=8)
        axes.set(xlabel="milliseconds", ylim=(len(names) - 0.4, -0.6))
        axes.legend()
        if path is not None:
            figure.savefig(path)
        return figure


def _how(layer: Layer) -> str:
    is_telling = layer.algorithm not in ("", layer.route)
    return f"{layer.route}: {layer.algorithm}" if is_telling else layer.route


def _of_sites(layer: Layer) -> list[str]:
    if layer.sites is None:
        return [""] * 3
    return [f"{layer.sites:,}", f"{layer.pairs:,}", *_milliseconds(layer.map_seconds)]


def _work(done: int, skipped: int) -> list[str]:
    return [f"{count / 1e6:,.1f}" if done + skipped else "" for count in (done, skipped)]


def _milliseconds(*seconds: float) -> list[str]:
    return [f"{1e3 * each:.2f}" for each in seconds]
