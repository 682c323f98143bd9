"""Time a model layer by layer, beside dense PyTorch."""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import skimconv as sc
from skimconv.cli import arguments, user_model
from skimconv.cli.display import check_plot_destination, save_plot
from skimconv.cli.errors import (
    CommandError,
    errors_of_user_code,
)
from skimconv.compiler.structure import split
from skimconv.models.profiling.grouping import rows_of
from skimconv.models.profiling.report import Profile

_WORDY_COLUMNS = ("Operations", "Why")
_WIDTH_FOR_ONE_TABLE = 160

_MAP_AXES = 3  # A batch, channels and at least one spatial axis.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    user_model.add_argument(parser)
    parser.add_argument(
        "shapes",
        nargs="+",
        type=arguments.shape,
        metavar="SHAPE",
        help="one for each input, such as 1x3x224x224 or 1,3,224,224",
    )
    wrapper = parser.add_mutually_exclusive_group()
    wrapper.add_argument(
        "--mask",
        type=arguments.share,
        metavar="SHARE",
        help="profile sc.Masked, on a central box with this share of the output",
    )
    wrapper.add_argument(
        "--stream",
        type=arguments.share,
        metavar="SHARE",
        help="profile sc.Stream, on a frame in which a central box with this share has changed",
    )
    parser.add_argument("--channels-last", action="store_true", help="lay the inputs out so")
    parser.add_argument(
        "--repeats",
        type=arguments.at_least(1),
        default=5,
        metavar="N",
        help="the calls that each median is of (default: %(default)s)",
    )
    parser.add_argument(
        "--every-layer", action="store_true", help="do not group many layers by their modules"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")
    parser.add_argument(
        "--plot", type=Path, metavar="PATH", help="save a chart of the times (.png, .pdf, .svg)"
    )


def run(args: argparse.Namespace, console: Console) -> None:
    if args.plot:
        check_plot_destination(args.plot, source=Path(args.model))
    # What the model's own code prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* cannot be captured")  # The report says why.
        warnings.filterwarnings("ignore", ".*LeafSpec")  # PyTorch's, on copying an exported model.
        with Console(stderr=True).status("Profiling"):
            report = _measure(args)

    if args.json:
        print(report.to_json())
    else:
        console.print(report.overview(), markup=False, highlight=False)
        _print_tables(report, console, args.every_layer)
    if args.plot:
        save_plot(report.plot(every_layer=args.every_layer), args.plot)
        if not args.json:
            console.print(f"Saved the plot to {args.plot}", soft_wrap=True)


def _measure(args: argparse.Namespace) -> Profile:
    model = user_model.load(args.model)
    inputs = _random_inputs(model, args.shapes, args.channels_last)
    result = user_model.dense_result(
        model, inputs
    )  # First, so that a wrong shape is named as such.
    with errors_of_user_code(f"cannot profile {args.model}"):
        if args.mask is not None:
            return _profile_masked(model, inputs, result, args.mask, args.repeats)
        if args.stream is not None:
            return _profile_stream(model, inputs, args.stream, args.repeats)
        return sc.profile(model, *inputs, repeats=args.repeats)


def _print_tables(report: Profile, console: Console, every_layer: bool) -> None:
    """In a narrow terminal the words get a table of their own, so that no number is cut."""
    numbers = report.table(every_layer=every_layer)
    if console.width >= _WIDTH_FOR_ONE_TABLE:
        console.print(numbers)
        return
    words = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in "Layer", *_WORDY_COLUMNS:
        words.add_column(heading, overflow="fold")
    for layer in rows_of(report.layers, every_layer=every_layer):
        words.add_row(layer.name, " + ".join(layer.operations), layer.reason)
    numbers.columns = [each for each in numbers.columns if each.header not in _WORDY_COLUMNS]
    numbers.padding = 0
    for column in numbers.columns[1:]:
        column.header, column.no_wrap = str(column.header).replace(" ", "\n"), True
    console.print(words, numbers)


def _random_inputs(
    model: nn.Module, shapes: Sequence[Sequence[int]], channels_last: bool
) -> list[Tensor]:
    """Uniform in [0, 1), with the dtype and device of the model's weights."""
    like, generator = user_model.typical_weight(model), torch.Generator().manual_seed(0)
    with errors_of_user_code(f"cannot make input of shape {user_model.describe(shapes)}"):
        inputs = [torch.rand(shape, generator=generator).to(like) for shape in shapes]
    if not channels_last:
        return inputs
    return [x.movedim(1, -1).contiguous().movedim(-1, 1) if _is_map(x) else x for x in inputs]


def _profile_masked(
    model: nn.Module, inputs: Sequence[Tensor], result: Any, share: float, repeats: int
) -> Profile:
    """Into an existing output like `result`, as a loop over frames would call it."""
    outputs, structure = split(result)
    _check_has_map("--mask", "an output", outputs)
    masks: list[Any] = [_central_box(y, share) if _is_map(y) else None for y in outputs]
    out = structure.filled([torch.zeros_like(y) for y in outputs])
    return sc.profile(model, *inputs, mask=structure.filled(masks), out=out, repeats=repeats)


def _profile_stream(
    model: nn.Module, inputs: Sequence[Tensor], share: float, repeats: int
) -> Profile:
    _check_has_map("--stream", "an input", inputs)
    stream = sc.Stream(model)
    out = stream(*inputs)
    changed = [x.clone().add_(_central_box(x, share)) if _is_map(x) else x for x in inputs]
    return sc.profile(stream, *changed, out=out, repeats=repeats)


def _is_map(tensor: Tensor) -> bool:
    return tensor.ndim >= _MAP_AXES


def _check_has_map(option: str, what: str, tensors: Sequence[Tensor]) -> None:
    if not any(map(_is_map, tensors)):
        shapes = user_model.describe([each.shape for each in tensors]) or "no tensor"
        raise CommandError(f"{option} needs {what} [N, C, *spatial], but the model has {shapes}")


def _central_box(tensor: Tensor, share: float) -> Tensor:
    """A mask of about that share of the spatial positions, and empty only for a share of 0."""
    grid = tensor.shape[2:]
    box = []
    for length in grid:
        side = max(round(length * share ** (1 / len(grid))), int(share > 0))
        box.append(slice((length - side) // 2, (length + side) // 2))
    mask = tensor.new_zeros(grid, dtype=torch.bool)
    mask[tuple(box)] = True
    return mask
