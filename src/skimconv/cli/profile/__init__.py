"""Time a model layer by layer, beside dense PyTorch."""

import argparse
import contextlib
import sys
import warnings
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

import skimconv as sc
from skimconv.cli import arguments, figures
from skimconv.cli.errors import errors_of_user_code
from skimconv.cli.profile import calls
from skimconv.cli.profile.loading import load_model
from skimconv.models.profiling.report import Profile

_WORDY_COLUMNS = ("Operations", "Why")
_WIDTH_FOR_ONE_TABLE = 160


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="module:factory, which returns a torch.nn.Module; or a .pt2 file from torch.export",
    )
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
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")
    parser.add_argument(
        "--plot", type=Path, metavar="PATH", help="save a chart of the times (.png, .pdf, .svg)"
    )


def run(args: argparse.Namespace, console: Console) -> None:
    if args.plot:
        figures.check_destination(args.plot, source=Path(args.model))
    # What the model's own code prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* cannot be captured")  # The report says why.
        warnings.filterwarnings("ignore", ".*LeafSpec")  # PyTorch's, on copying an exported model.
        with Console(stderr=True).status("Profiling"):
            report = _measure(args)

    if args.json:
        print(report.to_json())
    else:
        _print_tables(report, console)
    if args.plot:
        figures.save(report.plot(), args.plot)
        if not args.json:
            console.print(f"Saved the plot to {args.plot}", soft_wrap=True)


def _measure(args: argparse.Namespace) -> Profile:
    model = load_model(args.model)
    inputs = calls.random_inputs(model, args.shapes, args.channels_last)
    result = calls.dense_result(model, inputs)  # First, so that a wrong shape is named as such.
    with errors_of_user_code(f"cannot profile {args.model}"):
        if args.mask is not None:
            return calls.profile_masked(model, inputs, result, args.mask, args.repeats)
        if args.stream is not None:
            return calls.profile_stream(model, inputs, args.stream, args.repeats)
        return sc.profile(model, *inputs, repeats=args.repeats)


def _print_tables(report: Profile, console: Console) -> None:
    """In a narrow terminal the words get a table of their own, so that no number is cut."""
    if console.width >= _WIDTH_FOR_ONE_TABLE:
        console.print(report)
        return
    words = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in "Layer", *_WORDY_COLUMNS:
        words.add_column(heading, overflow="fold")
    for layer in report.layers:
        words.add_row(layer.name, " + ".join(layer.operations), layer.reason)
    numbers = report.table()
    numbers.columns = [each for each in numbers.columns if each.header not in _WORDY_COLUMNS]
    numbers.padding = 0
    for column in numbers.columns[1:]:
        column.header, column.no_wrap = str(column.header).replace(" ", "\n"), True
    console.print(words, numbers)
