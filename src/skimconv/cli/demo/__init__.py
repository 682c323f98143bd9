"""Run a masked layer beside dense PyTorch, on a video, an image or a LiDAR scan."""

import argparse
from pathlib import Path

from rich.console import Console

from skimconv.cli.demo import masked, plot
from skimconv.cli.demo.drawn import draw_scene
from skimconv.cli.demo.files import read_scene
from skimconv.cli.display import fact_table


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


def run(args: argparse.Namespace, console: Console) -> None:
    if args.plot:
        plot.check_destination(args.plot, source=args.file)

    with console.status("Preparing the scene"):
        scene = read_scene(args.file) if args.file else draw_scene()
    active = f"{scene.density:.1%} ({int(scene.mask.sum()):,} of {scene.mask.numel():,} positions)"
    console.print(fact_table({"Input": scene.source, "Mask": scene.rule, "Active": active}))

    with console.status("Timing the masked layer"):
        layer = masked.Layer.on(scene)
        comparison = masked.compare(layer, scene.mask)
    masked.report(comparison, console)

    if args.plot:
        with console.status("Timing the layer at other densities"):
            sweep = masked.sweep_density(layer)
        plot.save(plot.draw(scene, comparison, sweep), args.plot)
        console.print(f"Saved the plot to {args.plot}", soft_wrap=True)
