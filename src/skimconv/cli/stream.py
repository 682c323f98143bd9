"""Find what sc.Stream gains for your model on your video, and at which settings."""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from rich.console import Console
from torch import Tensor

import skimconv as sc
from skimconv.cli import arguments, decoding, feeding, normalisation, user_model
from skimconv.cli.display import check_plot_destination, fact_table, save_plot
from skimconv.cli.errors import (
    CommandError,
    check_has_content,
    errors_of_reading,
    errors_of_user_code,
    warn,
)
from skimconv.cli.user_model import UserModel
from skimconv.models.sweeping.metric import Metric
from skimconv.models.sweeping.replay import Replay
from skimconv.models.sweeping.report import Sweep

_THRESHOLDS = [0.0, 0.01, 0.02, 0.04]
_ON_METRICS = (
    "The error is that of all outputs, which for a detector are mostly background. To judge by "
    "your own task, pass --metric."
)
_TO_NHWC = "model.register_forward_pre_hook(lambda _, x: x[0].permute(0, 2, 3, 1))"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    user_model.add_arguments(parser)
    parser.add_argument("video", type=Path, metavar="VIDEO", help="a clip from your camera")
    parser.add_argument(
        "--size",
        type=arguments.picture_size,
        metavar="WxH",
        help="stretch the frames to this width and height (default: what a .onnx or saved file "
        "says, or else the video's own)",
    )
    parser.add_argument(
        "--start",
        type=arguments.at_least(0),
        default=0,
        metavar="N",
        help="the first frame, counted from 0 (default: %(default)s)",
    )
    parser.add_argument(
        "--frames",
        type=arguments.at_least(2),
        default=100,
        metavar="N",
        help="use at most this many (default: %(default)s)",
    )
    parser.add_argument("--channels-last", action="store_true", help="lay the frames out so")
    normalisation.add_arguments(parser)
    parser.add_argument(
        "--thresholds",
        "--threshold",
        type=arguments.several(arguments.share),
        default=_THRESHOLDS,
        metavar="SHARES",
        help="shares of the pixel range, whatever the normalisation (default: 0,1%%,2%%,4%%; "
        "or 0, 0.5, 1 and 2 times a saved Stream's)",
    )
    parser.add_argument(
        "--tolerances",
        "--tolerance",
        type=arguments.several(arguments.share),
        metavar="SHARES",
        help="for the maps inside the model (default: 0,0.02,0.05,0.1, and a saved Stream's)",
    )
    parser.add_argument(
        "--metric",
        metavar="MODULE:FUNCTION",
        help="the error of (result, reference), lower being better (default: a relative error)",
    )
    parser.add_argument(
        "--max-error",
        type=arguments.not_negative,
        default=0.05,
        metavar="ERROR",
        help="the most mean error of a recommended setting (default: %(default)s)",
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="PATH",
        help="save speed-up against error, and what was recomputed (.png, .pdf, .svg)",
    )


def run(args: argparse.Namespace, console: Console) -> None:
    normalise = normalisation.Normalisation(args.channels, args.white, args.mean, args.std)
    if args.plot:
        for source in args.video, Path(args.model):
            check_plot_destination(args.plot, source)
    with errors_of_reading(args.video):
        check_has_content(args.video)
        decoding.check_complete(args.video)
    if len(first := list(islice(_pixels(args, args.size), 2))) < 2:
        raise CommandError(f"{args.video} has fewer than two frames from frame {args.start} on")

    with contextlib.redirect_stdout(sys.stderr), _warnings_in_one_line():
        model, metric = user_model.load(args.model), _metric(args.metric)
        height, width, _ = first[0].shape
        feed = feeding.feed_for(model, args, normalise, (width, height))
        frame = feed(next(_pixels(args, feed.size)))
        model.dense_result([frame])  # So that a wrong size is named as such.
        # A Stream follows the pixels of [N, C, H, W]. A saved graph takes no hook.
        is_hooked = feed.is_nhwc and model.saved is None
        if is_hooked:
            model.module.register_forward_pre_hook(lambda _, x: x[0].permute(0, 2, 3, 1))
            feed = replace(feed, is_nhwc=False, layout=torch.channels_last)
        elif feed.is_nhwc:
            warn(f"{model.what_it_takes()}, with its channels last, so a Stream skips little")
        report = _measure(args, model, feed, metric)

    last, shape = args.start + report.frames - 1, list(frame.shape)
    facts = {
        "Video": f"{args.video.name}, frames {args.start} to {last}, as {shape}",
        "Threshold": f"a share of the pixel range, which is {feed.normalise.pixel_range:.4g} in "
        "the model's units",
        "Error": f"{args.metric or 'relative'}, against sc.optimize on the true frames",
    }
    console.print(fact_table(facts), report._table(), report._verdict())
    if metric is None and report.recommended is None:
        console.print(_ON_METRICS)
    if is_hooked:
        console.print(f"{_TO_NHWC}  # so that it takes [1, C, H, W]", soft_wrap=True)
    console.print(report._code(), soft_wrap=True)  # Unbroken, to be pasted.
    if args.plot:
        save_plot(report.plot(), args.plot)
        console.print(f"Saved the plot to {args.plot}", soft_wrap=True)


def _measure(
    args: argparse.Namespace, model: UserModel, feed: feeding.Feed, metric: Metric | None
) -> Sweep:
    pixel_range = feed.normalise.pixel_range
    is_around_own = isinstance(model.saved, sc.Stream) and args.thresholds is _THRESHOLDS
    # Rounded now, so that the line to paste is short and yet is just what was measured.
    thresholds = [float(f"{share * pixel_range:.4g}") for share in args.thresholds]
    with errors_of_user_code(f"cannot sweep {args.model}"):
        report = model.stream(args).sweep(
            Replay(lambda: map(feed, _pixels(args, feed.size))),
            metric,
            thresholds=None if is_around_own else thresholds,
            tolerances=args.tolerances,
            max_error=args.max_error,
            progress=True,
        )
    return replace(report, _pixel_range=pixel_range, _first_frame=args.start)


def _pixels(args: argparse.Namespace, size: tuple[int, int] | None) -> Iterator[Tensor]:
    with errors_of_reading(args.video):
        frames = decoding.frames(args.video, lambda *own: size or own, args.start)
        yield from map(torch.tensor, islice(frames, args.frames))


def _metric(source: str | None) -> Metric | None:
    if source is None:
        return None
    if not user_model.is_name(source):
        raise CommandError(f"--metric is {source!r}, but must be module:function")
    metric: Metric = user_model.imported(source, f"cannot find {source}")
    if not callable(metric):
        raise CommandError(f"{source} is a {type(metric).__name__}, but must be a function")
    return metric


@contextlib.contextmanager
def _warnings_in_one_line() -> Iterator[None]:
    """Each once, and only if all goes well: that a model cannot be captured explains its times."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("default", ".* cannot be captured")
        warnings.filterwarnings("ignore", ".*LeafSpec")  # PyTorch's, on copying an exported model.
        yield
    for message in dict.fromkeys(str(each.message) for each in caught):
        warn(message)
