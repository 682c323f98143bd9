"""N: dense convolution and pooling in any number of dimensions."""

from benchmarks.case import Case, Target
from benchmarks.workloads.dense import Dense
from benchmarks.workloads.layer import Layer
from benchmarks.workloads.pooling import Pooling4d
from benchmarks.workloads.sliced import HighRank

# Each is 2.3 to 3.2 GFLOP, not counting products with padding.
N1 = [
    Case(
        "N1",
        f"{len(size)}-D, {channels} to {channels} on {' x '.join(map(str, size))}",
        HighRank(Layer(channels, channels, size)),
        must=Target(1.2, share=0.65),
        goal=Target(4),
    )
    for channels, size in [
        (16, (16,) * 4),
        (64, (9,) * 4),
        (16, (8,) * 5),
        (64, (5,) * 5),
        (16, (5,) * 6),
        (64, (3, 3, 3, 4, 4, 4)),
    ]
]

N2_LAYERS = {
    f"{channels} to {channels} on {side}^{rank}, stride {stride}": Layer(
        channels, channels, (side,) * rank, stride=stride, bias=False
    )
    for channels, side, rank, stride in [
        (64, 56, 2, 1),  # ResNet-50's 3 x 3 layers
        (128, 56, 2, 2),
        (128, 28, 2, 1),
        (256, 28, 2, 2),
        (256, 14, 2, 1),
        (512, 14, 2, 2),
        (512, 7, 2, 1),
        (32, 32, 3, 1),
    ]
}

N2 = [
    Case(
        "N2",
        f"{name}, {'with both gradients' if backward else 'forward'}",
        Dense((layer,), backward, forced=True),
        must=Target(1),
        goal=Target(goal),
    )
    for backward, goal in [(False, 2), (True, 1.8)]
    for name, layer in N2_LAYERS.items()
]

N3 = [
    Case(
        "N3",
        f"{kind} pool, 2 x 16 x 24^4, kernel {kernel}, stride {stride}, forward and backward",
        Pooling4d(kind, (2, 16, 24, 24, 24, 24), kernel, stride, padding),
        must=Target(2),
        goal=Target(share=0.8),
    )
    for kind in ("max", "avg")
    for kernel, stride, padding in [(2, 2, 0), (3, 3, 0), (3, 2, 1)]
]

CASES = (*N1, *N2, *N3)
