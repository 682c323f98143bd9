"""P: pruned weights, against dense PyTorch."""

from benchmarks.case import Case, Layout, Mean, Point, Target
from benchmarks.workloads.layer import Layer
from benchmarks.workloads.pruned import HugeKernel, PrunedLayer

# One 3 x 3 layer of each stage of ResNet-50: its name, channels and side.
RESNET_50 = [
    ("layer1.1.conv2", 64, 56),
    ("layer2.1.conv2", 128, 28),
    ("layer3.1.conv2", 256, 14),
    ("layer4.1.conv2", 512, 7),
]
REAL_LEVELS = (70, 80, 90, 95, 98)  # other levels have random patterns
BATCHES = (1, 16)


def stages(percent: int, batch: int, *, backward: bool = False) -> dict[str, PrunedLayer]:
    return {
        f"{percent}% zeros, {channels} on {side} x {side}, batch {batch}": PrunedLayer(
            Layer(channels, channels, (side, side), batch=batch, bias=False),
            percent,
            name if percent in REAL_LEVELS else None,
            backward,
        )
        for name, channels, side in RESNET_50
    }


def never_slower(percent: int, batch: int) -> Target:
    return Target(0.75 if batch == 1 and percent < 50 else 0.9)


P1_AND_P2 = [
    Case(
        row,
        label,
        workload,
        must=never_slower(percent, batch),
        mean=Mean(f"{percent}% zeros", Target(must), Target(goal)),
    )
    for row, percent, must, goal in [("P1", 90, 4, 7.5), ("P2", 70, 1.5, 2.7), ("P2", 98, 9, 25)]
    for batch in BATCHES
    for label, workload in stages(percent, batch).items()
]

P2_LEVELS = [
    Case(
        "P2",
        f"sweep, {label}",
        workload,
        must=never_slower(percent, batch),
        point=Point("zeros (%)", f"{workload.layer.in_channels} channels, batch {batch}", percent),
    )
    for percent in (0, 20, 40, 50, 60, 80, 95)
    for batch in BATCHES
    for label, workload in stages(percent, batch).items()
]

P3 = [
    Case(
        "P3",
        f"{label}, with both gradients",
        workload,
        must=Target(0.9),
        mean=Mean("95% zeros, with both gradients", Target(6), Target(12)),
    )
    for label, workload in stages(95, 16, backward=True).items()
]

P4 = Case(
    "P4",
    "a new 300 x 300 kernel, 1% non-zero, over 3 x 3",
    HugeKernel((300, 300), (3, 3), 0.01, layouts=(Layout.CONTIGUOUS,)),
    must=Target(0.7),
    goal=Target(2),
)

# Shapes beside ResNet-50's, so that tuning for those alone would show.
P5 = [
    Case(
        "P5",
        f"90% random zeros, {channels} on {side} x {side}, batch {batch}",
        PrunedLayer(Layer(channels, channels, (side, side), batch=batch, bias=False), 90),
    )
    for channels, side, batch in [(256, 13, 1), (128, 19, 17), (48, 160, 1)]
]

CASES = (*P1_AND_P2, *P2_LEVELS, *P3, P4, *P5)
