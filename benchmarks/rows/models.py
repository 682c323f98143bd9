"""G: whole models, against the best of PyTorch, ONNX Runtime and OpenVINO."""

from benchmarks.case import LAST, Case, Target
from benchmarks.workloads import networks
from benchmarks.workloads.blocks import Corner
from benchmarks.workloads.clips import Noise, Video
from benchmarks.workloads.masks import Blocks
from benchmarks.workloads.networks import Model
from benchmarks.workloads.runtimes import describe_peers
from benchmarks.workloads.whole_models import MaskedModel, Optimized, Streamed

PEERS = describe_peers()

G1 = [
    Case(
        "G1",
        f"five layers, 720 x 1280, {name}, into out, {PEERS}",
        MaskedModel(Model(networks.five_layers, (1, 7, 720, 1280)), Blocks(density, 32)),
        must=Target(must),
        goal=Target(goal),
        gpu_must=Target(4) if density < 1 else None,
    )
    for name, density, must, goal in [("10% blocks", 0.1, 12, 30), ("all active", 1, 2, 4)]
]

G2 = Case(
    "G2",
    f"two residual units, 400 x 700, a corner of 10%, into out, {PEERS}",
    MaskedModel(Model(networks.residual_units, (1, 96, 400, 700)), Corner(0.1)),
    must=Target(12),
    goal=Target(25),
)

G3 = [
    Case(
        "G3",
        f"five layers on {name}, into out, {PEERS}",
        Streamed(
            Model(networks.five_layers, (1, 3, *size)),
            clip,
            threshold=0.02,
            layouts=LAST,
        ),
        must=Target(must),
        goal=Target(goal),
    )
    for name, clip, size, must, goal in [
        ("10 indoor frames", Video("video/indoor.mp4", 100, 60), (432, 768), 7, 16),
        ("5 dashcam frames", Video("video/dashcam.mp4", 0, 30), (540, 960), 2.3, 5),
        ("2 frames of noise", Noise(12), (432, 768), 2, 3),
    ]
]

G4 = [
    Case(
        "G4",
        f"ResNet-50, 90% zeros, batch {batch}, {PEERS}",
        Optimized(Model(networks.resnet_50, (batch, 3, 224, 224), "pruned/resnet50_90.npz")),
        must=Target(must),
        goal=Target(goal),
    )
    for batch, must, goal in [(1, 3.5, 6.5), (16, 4, 7)]
]

G5 = Case(
    "G5",
    f"dense MobileNetV2, batch 1, {PEERS}",
    Optimized(Model(networks.mobilenet_v2, (1, 3, 224, 224))),
    must=Target(1),
    goal=Target(1.6),
)

CASES = (*G1, G2, *G3, *G4, G5)
