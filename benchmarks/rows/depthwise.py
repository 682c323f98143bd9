"""D: depthwise convolution, forward and backward."""

from benchmarks.case import Case, Layout, Point, Target
from benchmarks.workloads import depthwise_networks
from benchmarks.workloads.converted import ConvertedTraining
from benchmarks.workloads.dense import Dense
from benchmarks.workloads.layer import Layer

# Channels, the input's side and the stride.
MOBILENET_V1 = [
    (32, 112, 1),
    (64, 112, 2),
    (128, 56, 1),
    (128, 56, 2),
    (256, 28, 1),
    (256, 28, 2),
    *[(512, 14, 1)] * 5,
    (512, 14, 2),
    (1024, 7, 1),
]

# Each has 600,000 elements, which keeps PyTorch's slowest kernel near a second.
SWEEP_SHAPES = [(16, 768, 7), (8, 384, 14), (4, 192, 28), (2, 96, 56), (1, 48, 112)]


def depthwise(shape: tuple[int, ...], kernel: int, stride: int = 1, *, bias: bool = True) -> Layer:
    batch, channels = shape[:2]
    return Layer(channels, channels, shape[2:], kernel, stride, channels, batch, bias)


def mobilenet_v1(batch: int) -> tuple[Layer, ...]:
    return tuple(
        depthwise((batch, channels, side, side), 3, stride, bias=False)
        for channels, side, stride in MOBILENET_V1
    )


D1 = [
    Case(
        "D1",
        f"MobileNetV1's 13 layers, batch {batch}",
        Dense(mobilenet_v1(batch), backward=True),
        must=Target(1.7),
        goal=Target(3.3),
        gpu_must=Target(1.5),
    )
    for batch in (1, 20, 40, 60, 80)
]

D2_AND_D3 = [
    Case(
        row,
        f"{shape}, kernel {kernel}",
        Dense((depthwise(shape, kernel),), backward=True),
        must=Target(must),
        goal=Target(goal),
        gpu_must=Target(8) if (row, kernel) == ("D2", 31) else None,
    )
    for row, shape, kernel, must, goal in [
        ("D2", (8, 96, 56, 56), 7, 4, 9),
        ("D2", (8, 128, 56, 56), 31, 25, 60),
        ("D3", (2, 32, 32, 56, 56), 3, 12, 35),
        ("D3", (8, 256, 4096), 31, 12, 30),
    ]
]

D4 = [
    Case(
        "D4",
        f"{(batch, channels, side, side)}, kernel {kernel}, {layout.value}",
        Dense(
            (depthwise((batch, channels, side, side), kernel),), backward=True, layouts=(layout,)
        ),
        must=Target(0.9),
        point=Point("kernel size", f"{side} x {side}, {layout.value}", kernel),
    )
    for layout in Layout
    for batch, channels, side in SWEEP_SHAPES
    for kernel in (3, 5, 7, 13, 31)
]

D5 = [
    Case("D5", f"{name} training step, batch {batch}", ConvertedTraining(build, batch))
    for name, build, batch in [
        ("MobileNetV1", depthwise_networks.mobilenet_v1, 8),
        ("ConvNeXt-T", depthwise_networks.convnext_t, 4),
    ]
]

CASES = (*D1, *D2_AND_D3, *D4, *D5)
