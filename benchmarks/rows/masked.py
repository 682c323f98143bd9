"""M: one layer under a mask, against dense PyTorch."""

from benchmarks.case import LAST, Case, Layout, Point, Target
from benchmarks.workloads.layer import Layer
from benchmarks.workloads.masked import MaskedForward, MaskedTraining
from benchmarks.workloads.masks import BirdsEye, Blocks

HD_LAYER = Layer(32, 32, (720, 1280))
SIDES = {"blocks": 16, "scattered": 1}
STREET = BirdsEye("lidar/street_0.bin", low=(0, -40, -3), high=(70.4, 40, 1))

M1 = [
    Case(
        "M1",
        f"32 to 32, 720 x 1280, 10% {kind}, into out",
        MaskedForward(HD_LAYER, Blocks(0.1, SIDES[kind]), into_out=True, layouts=LAST),
        must=Target(must),
        goal=Target(goal),
    )
    for kind, must, goal in [("blocks", 14, 30), ("scattered", 9, 16)]
]

M2 = [
    Case(
        "M2",
        f"10% blocks, fresh output, {layout.value}",
        MaskedForward(HD_LAYER, Blocks(0.1, SIDES["blocks"]), layouts=(layout,)),
        must=Target(8),
        goal=Target(18),
    )
    for layout in (Layout.CHANNELS_LAST, Layout.CONTIGUOUS)
]

M3_DENSITIES = [
    Case(
        "M3",
        f"{percent}% {kind}, {output}",
        MaskedForward(
            HD_LAYER,
            Blocks(percent / 100, SIDES[kind]),
            into_out=output == "into out",
            peer_masks=True,
            layouts=LAST,
        ),
        must=Target(1.5),
        goal=Target(3),
        point=Point("density (%)", f"{kind}, {output}", percent),
    )
    for kind, output, percents in [
        ("scattered", "fresh output", (0, 10, 25, 50, 75, 90, 100)),
        ("scattered", "into out", (0, 50, 90, 100)),
        ("blocks", "into out", (10, 50, 90)),
    ]
    for percent in percents
]

M3_CHANNELS = [
    Case(
        "M3",
        f"{inputs} to {outputs} channels, 1024 x 1024, 5% scattered",
        MaskedForward(Layer(inputs, outputs, (1024, 1024)), Blocks(0.05, 1), peer_masks=True),
        must=Target(1.5),
        goal=Target(3),
        # 1 to 64 stands alone: it is bound by writing its output.
        point=Point("channels", "5% scattered", inputs) if inputs == outputs else None,
    )
    for inputs, outputs in [(1, 64), (1, 1), (3, 3), (8, 8), (16, 16), (64, 64)]
]

M4 = Case(
    "M4",
    "64 to 64, 400 x 352, LiDAR cells, into out",
    MaskedForward(Layer(64, 64, (400, 352)), STREET, into_out=True),
    must=Target(12),
    goal=Target(25),
)

M5 = [
    Case(
        "M5",
        f"10% {kind}, forward and backward",
        MaskedTraining(HD_LAYER, Blocks(0.1, side), layouts=LAST),
        must=Target(4),
    )
    for kind, side in SIDES.items()
]

CASES = (*M1, *M2, *M3_DENSITIES, *M3_CHANNELS, M4, *M5)
