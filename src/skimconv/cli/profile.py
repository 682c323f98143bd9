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
from torch import Tensor

import skimconv as sc
from skimconv.cli import arguments, signatures, user_model
from skimconv.cli.display import check_plot_destination, save_plot
from skimconv.cli.errors import (
    CommandError,
    errors_of_user_code,
    warn,
)
from skimconv.cli.user_model import UserModel
from skimconv.compiler.structure import split
from skimconv.models.profiling.grouping import rows_of
from skimconv.models.profiling.report import Profile

_WORDY_COLUMNS = ("Operations", "Why")
_WIDTH_FOR_ONE_TABLE = 160

_MAP_AXES = 3  # A batch, channels and at least one spatial axis.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    user_model.add_arguments(parser)
    shapes = parser.add_argument(
        "shapes",
        nargs="+",
        type=arguments.shape,
        metavar="SHAPE",
        help="one for each input, such as 1x3x224x224 or 1,3,224,224 (default: what "
        "a .onnx or saved file says)",
    )
    shapes.required = False  # With nargs="*", no SHAPE could follow an option.
    parser.set_defaults(usage_error=parser.error)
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
    if not args.shapes and not user_model.names_its_inputs(args.model):
        args.usage_error("SHAPE is required, unless MODEL is a .onnx or saved file")
    if args.plot:
        check_plot_destination(args.plot, source=Path(args.model))
    # What the model's own code prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* cannot be captured")  # The report says why.
        warnings.filterwarnings("ignore", ".*LeafSpec")  # PyTorch's, on copying an exported model.
        with Console(stderr=True).status("Profiling"):
            model = user_model.load(args.model)
            inputs = _random_inputs(model, args.shapes or _own_shapes(model), args.channels_last)
            report = _measure(model, inputs, args)

    if args.json:
        print(report.to_json())
    else:
        if not args.shapes:
            used = tuple(signatures.Input(tuple(x.shape), x.dtype) for x in inputs)
            console.print(f"Input, from the file: {signatures.describe(used)}")
        console.print(report.overview(), markup=False, highlight=False)
        _print_tables(report, console, args.every_layer)
    if args.plot:
        save_plot(report.plot(every_layer=args.every_layer), args.plot)
        if not args.json:
            console.print(f"Saved the plot to {args.plot}", soft_wrap=True)


def _measure(model: UserModel, inputs: Sequence[Tensor], args: argparse.Namespace) -> Profile:
    result = model.dense_result(inputs)  # First, so that a wrong shape is named as such.
    exact = model.is_exact(args)
    with errors_of_user_code(f"cannot profile {args.model}"):
        if args.mask is not None:
            masked = sc.Masked(model.module, exact=exact)
            return _profile_masked(masked, inputs, result, args.mask, args.repeats)
        if args.stream is not None:
            if any(each.is_nhwc for each in model.signature_for([x.shape for x in inputs]) or ()):
                warn(f"{model.what_it_takes()}, but --stream puts its box in [N, C, H, W]")
            return _profile_stream(model.stream(args), inputs, args.stream, args.repeats)
        return sc.profile(sc.optimize(model.module, exact=exact), *inputs, repeats=args.repeats)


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


def _own_shapes(model: UserModel) -> list[tuple[int, ...]]:
    shapes = [each.whole_shape for each in model.signatures[0]]
    if None in shapes:
        raise CommandError(
            f"{model.what_it_takes()}, with dynamic axes, so it needs a SHAPE for each input, "
            "such as 1x3x224x224"
        )
    return [each for each in shapes if each is not None]


def _random_inputs(
    model: UserModel, shapes: Sequence[Sequence[int]], channels_last: bool
) -> list[Tensor]:
    """With the dtypes that the model's file names, or else the dtype and device of its weights."""
    like, generator = model.typical_weight(), torch.Generator().manual_seed(0)
    signature = model.signature_for(shapes)
    dtypes = [each.dtype for each in signature] if signature else [like.dtype] * len(shapes)
    with errors_of_user_code(f"cannot make input of shape {user_model.describe(shapes)}"):
        pairs = zip(shapes, dtypes, strict=True)
        inputs = [_random(*pair, generator).to(like.device) for pair in pairs]
    if not channels_last:
        return inputs
    return [x.movedim(1, -1).contiguous().movedim(-1, 1) if _is_map(x) else x for x in inputs]


def _random(shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    if dtype == torch.uint8:
        return torch.randint(256, (*shape,), generator=generator, dtype=dtype)
    if dtype.is_floating_point:
        return torch.rand(shape, generator=generator).to(dtype)
    return torch.ones(shape, dtype=dtype)  # likely to be valid as an index, a size or a flag


def _profile_masked(
    masked: sc.Masked, inputs: Sequence[Tensor], result: Any, share: float, repeats: int
) -> Profile:
    """Into an existing output like `result`, as a loop over frames would call it."""
    outputs, structure = split(result)
    _check_has_map("--mask", "an output", outputs)
    masks: list[Any] = [_central_box(y, share) if _is_map(y) else None for y in outputs]
    out = structure.filled([torch.zeros_like(y) for y in outputs])
    return sc.profile(masked, *inputs, mask=structure.filled(masks), out=out, repeats=repeats)


def _profile_stream(
    stream: sc.Stream, inputs: Sequence[Tensor], share: float, repeats: int
) -> Profile:
    _check_has_map("--stream", "an input", inputs)
    out = stream(*inputs)
    step = 1 + round(stream.threshold)  # A saved stream's may be in levels of 255.
    changed = [_changed(x, share, step) if _is_map(x) else x for x in inputs]
    return sc.profile(stream, *changed, out=out, repeats=repeats)


def _changed(x: Tensor, share: float, step: int) -> Tensor:
    """In a central box. For bytes the sum wraps around, which is a change too."""
    return x.clone().add_((step * _central_box(x, share)).to(x.dtype))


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
