"""One masked layer on the LLVM kernel, timed and checked against dense PyTorch."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from rich.console import Console

import skimconv as sc
from skimconv.cli.demo.contest import BACKEND, interleaved_medians, speed_table
from skimconv.cli.demo.scene import Scene
from skimconv.cli.display import fact_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CHANNELS = 32
LAYER = f"3 x 3 convolution, {CHANNELS} to {CHANNELS} channels, float32, channels-last"

_ROUNDS = 7
_SWEEP_ROUNDS = 3
_SWEEP_DENSITIES = (0.0, 0.05, 0.1, 0.25, 0.5, 0.75, 1.0)
_SWEEP_BLOCK_SIZES = {"scattered pixels": 1, "16 x 16 blocks": 16}


@dataclass(frozen=True)
class Layer:
    """A convolution and its input. Random weights take the same time as trained ones."""

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor

    @classmethod
    def on(cls, scene: Scene) -> "Layer":
        """The second layer of a network whose first has turned the picture into features."""
        normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        stem = normal(CHANNELS, 3, 3, 3) / (3 * 9) ** 0.5
        weight = normal(CHANNELS, CHANNELS, 3, 3) / (CHANNELS * 9) ** 0.5
        features = F.conv2d(_channels_last(scene.picture[None]), stem, padding=1).relu_()
        return cls(_channels_last(features), _channels_last(weight), normal(CHANNELS) / 10)

    def dense(self) -> torch.Tensor:
        return F.conv2d(self.x, self.weight, self.bias, padding=1)

    def module(self) -> torch.nn.Module:
        conv = torch.nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        conv.load_state_dict({"weight": self.weight, "bias": self.bias})
        return conv.eval()

    def masked(self, mask: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        with sc.backend(BACKEND):
            return sc.conv(self.x, self.weight, self.bias, padding=1, mask=mask, out=out)


@dataclass(frozen=True)
class Comparison:
    dense_seconds: float
    optimized_seconds: float  # Every position, into an existing output.
    reused_seconds: float  # Masked, into an existing output.
    fresh_seconds: float  # Masked, into a new output.
    largest_difference: float
    largest_value: float


@dataclass(frozen=True)
class Sweep:
    dense_seconds: float
    curves: dict[str, list[tuple[float, float]]]  # For each kind of mask: density and seconds.


def compare(layer: Layer, mask: torch.Tensor) -> Comparison:
    expected = layer.dense().mul_(mask)
    out = torch.zeros_like(expected)
    calls = [partial(layer.masked, mask, out), partial(layer.masked, mask)]
    optimized = partial(sc.optimize(layer.module()), layer.x, out=torch.empty_like(expected))
    with sc.backend(BACKEND):
        dense, whole, reused, fresh = interleaved_medians([layer.dense, optimized, *calls], _ROUNDS)
    # Both outputs are compared in full, so a write outside the mask would show too.
    errors = [result.sub_(expected).abs_().max() for result in (out, layer.masked(mask))]
    difference = torch.stack(errors).max()
    return Comparison(dense, whole, reused, fresh, float(difference), float(expected.abs_().max()))


def report(comparison: Comparison, console: Console) -> None:
    method = {
        "Layer": LAYER,
        "Kernel": f'forced with sc.backend("{BACKEND}"); threads: {torch.get_num_threads()}',
        "Times": f"medians of {_ROUNDS} interleaved runs, after one to warm up",
    }
    console.print(fact_table(method))

    skipping = {
        "skimconv, masked, into out=": comparison.reused_seconds,
        "skimconv, masked, new output": comparison.fresh_seconds,
    }
    console.print(speed_table(comparison.dense_seconds, comparison.optimized_seconds, skipping))
    console.print(
        f"Largest difference from PyTorch: {comparison.largest_difference:.2g}, "
        f"in values up to {comparison.largest_value:.2g}"
    )


def sweep_density(layer: Layer) -> Sweep:
    """Time the layer into an existing output under random masks, from empty to full."""
    out = torch.zeros_like(layer.x)
    generator = torch.Generator().manual_seed(0)
    masks = [
        (kind, _random_mask(out.shape[2:], density, block_size, generator))
        for kind, block_size in _SWEEP_BLOCK_SIZES.items()
        for density in _SWEEP_DENSITIES
    ]
    calls = [partial(layer.masked, mask, out) for _, mask in masks]
    dense, *times = interleaved_medians([layer.dense, *calls], _SWEEP_ROUNDS)

    curves: dict[str, list[tuple[float, float]]] = {kind: [] for kind in _SWEEP_BLOCK_SIZES}
    for (kind, mask), seconds in zip(masks, times, strict=True):
        curves[kind].append((float(mask.float().mean()), seconds))
    return Sweep(dense, {kind: sorted(curve) for kind, curve in curves.items()})


def _random_mask(
    shape: torch.Size, density: float, block_size: int, generator: torch.Generator
) -> torch.Tensor:
    rows, columns = (torch.arange(length) // block_size for length in shape)
    blocks = torch.rand(int(rows[-1]) + 1, int(columns[-1]) + 1, generator=generator) < density
    return blocks[rows[:, None], columns]


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def draw(scene: Scene, comparison: Comparison, sweep: Sweep) -> "Figure":
    """The input, the mask, and time against density."""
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
