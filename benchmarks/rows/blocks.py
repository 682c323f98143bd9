"""B: gathering blocks, running a dense layer on them and scattering them back."""

from benchmarks.case import LAST, Case, Layout, Point, Target
from benchmarks.workloads.blocks import BlockCopy, BlockLayer, Corner
from benchmarks.workloads.layer import Layer
from benchmarks.workloads.masks import Blocks

SBNET_LAYER = Layer(24, 24, (400, 700), bias=False)

B1 = [
    Case(
        "B1",
        f"24 to 24, 400 x 700, a corner of 10%, block 16, {interface}",
        workload,
        must=Target(3.5),
        goal=Target(8),
    )
    for interface, workload in [
        ("compat.sbnet", BlockLayer(SBNET_LAYER, Corner(0.1), 16, True, layouts=LAST)),
        ("sc.Blocks", BlockLayer(SBNET_LAYER, Corner(0.1), 16)),
    ]
]

B2 = [
    Case(
        "B2",
        f"{verb} {percent}% of {channels} x 704 x 1280, tiles of {tile}, {layout.value}",
        BlockCopy(
            Layer(channels, channels, (704, 1280)),
            Blocks(percent / 100, tile),
            tile + 2,
            scatters=verb == "scatter",
            layouts=(layout,),
        ),
        must=Target(share=0.7),
    )
    for verb in ("gather", "scatter")
    for channels, tile, percent in [(24, 16, 10), (32, 32, 20)]
    for layout in Layout
]

B3 = [
    Case(
        "B3",
        f"B1 with a corner of {percent}%",
        BlockLayer(SBNET_LAYER, Corner(percent / 100), 16, layouts=LAST),
        point=Point("density (%)", "corner, block 16", percent),
    )
    for percent in (100, 50, 25, 10, 5, 1, 0)
]

CASES = (*B1, *B2, *B3)
