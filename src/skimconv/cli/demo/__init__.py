"""Run each way of skipping work beside dense PyTorch, on a video, an image or a LiDAR scan."""

import argparse
import sys
from pathlib import Path

from rich.console import Console

from skimconv.cli import arguments
from skimconv.cli.demo import contest, image, lidar, masked, streaming, video, workloads
from skimconv.cli.demo.scene import Scene, draw_scene
from skimconv.cli.display import check_plot_destination, fact_table, save_plot
from skimconv.cli.errors import CommandError, check_has_content, errors_of_reading

_PARTS = ("masked", *workloads.BY_NAME, "stream")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="a video, an image or a LiDAR scan (.bin, .npy); without it a scene is drawn",
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="PATH",
        help="save a picture of the input, the mask and time against density (.png, .pdf, .svg)",
    )
    parser.add_argument(
        "--only",
        action="append",
        choices=_PARTS,
        metavar="PART",
        help=f"run this part alone; may be repeated ({', '.join(_PARTS)})",
    )
    parser.add_argument(
        "--frames",
        type=arguments.at_least(2),
        default=150,
        metavar="N",
        help="stream at most this many frames of a video (default: %(default)s)",
    )
    parser.add_argument(
        "--columns",
        type=arguments.at_least(3),
        metavar="N",
        help="the numbers in each point of a .bin scan, x, y and z first "
        "(default: 4 as in KITTI, or for a .pcd.bin 5 as in nuScenes)",
    )
    parser.add_argument(
        "--dtype", choices=lidar.DTYPES, help="the type of those numbers (default: float32)"
    )


def run(args: argparse.Namespace, console: Console) -> None:
    parts = args.only or _PARTS
    suffix = args.file.suffix.lower() if args.file else ""
    is_video, layout = suffix in video.SUFFIXES, lidar.Layout(args.columns, args.dtype)
    if layout != lidar.Layout() and suffix != ".bin":
        raise CommandError("--columns and --dtype need a .bin scan as FILE")
    if args.only and "stream" in parts and not is_video:
        raise CommandError(f"--only stream needs a video as FILE: {', '.join(video.SUFFIXES)}")
    if args.plot:
        check_plot_destination(args.plot, source=args.file)

    with console.status("Preparing the scene"):
        scene = read_scene(args.file, layout) if args.file else draw_scene()
    if scene.doubt:
        print(f"skimconv: warning: {args.file}: {scene.doubt}", file=sys.stderr)
    active = f"{scene.density:.1%} ({int(scene.mask.sum()):,} of {scene.mask.numel():,} positions)"
    console.print(fact_table({"Input": scene.source, "Mask": scene.rule, "Active": active}))

    if "masked" in parts or args.plot:
        _show_masked_layer(scene, args.plot, console)
    if chosen := [build for name, build in workloads.BY_NAME.items() if name in parts]:
        contest.show(chosen, scene, console)
    if "stream" in parts and is_video:
        streaming.show(args.file, args.frames, console)


def _show_masked_layer(scene: Scene, plot_path: Path | None, console: Console) -> None:
    console.print("\nA masked layer", style="bold underline")
    with console.status("Timing the masked layer"):
        layer = masked.Layer.on(scene)
        comparison = masked.compare(layer, scene.mask)
    masked.report(comparison, console)

    if plot_path:
        with console.status("Timing the layer at other densities"):
            sweep = masked.sweep_density(layer)
        save_plot(masked.draw(scene, comparison, sweep), plot_path)
        console.print(f"Saved the plot to {plot_path}", soft_wrap=True)


def read_scene(path: Path, layout: lidar.Layout | None = None) -> Scene:
    """By the reader that the suffix names."""
    # A reader raises OSError or ValueError for a file that it cannot use.
    with errors_of_reading(path):
        check_has_content(path)
        suffix = path.suffix.lower()
        if suffix in video.SUFFIXES:
            return video.read(path)
        if suffix in image.SUFFIXES:
            return image.read(path)
        if suffix in lidar.SUFFIXES:
            return lidar.read(path, layout or lidar.Layout())
        known = ", ".join([*video.SUFFIXES, *image.SUFFIXES, *lidar.SUFFIXES])
        raise ValueError(f"its suffix must be one of {known}")
