"""S: sparse input, given as coordinates and features."""

from dataclasses import replace

from benchmarks.case import Case, Target
from benchmarks.workloads.gathered import Window
from benchmarks.workloads.layer import Layer
from benchmarks.workloads.masks import Blocks
from benchmarks.workloads.scans import Scans
from benchmarks.workloads.sparse_networks import (
    Inference,
    Scaling,
    Stage,
    Training,
    submanifold_stages,
)
from benchmarks.workloads.visible import VisiblePatches

SPCONV, PLAIN = "against spconv", "against gather and index_add_"
NAMES = tuple(f"lidar/street_{number}.bin" for number in range(4))
STREET = Scans(NAMES[:1], voxel=(0.1, 0.05, 0.05), spatial_shape=(41, 1600, 1408))
DRIVE = Scans(NAMES, voxel=(0.2, 0.2, 0.2), spatial_shape=(20, 400, 352), as_time=True)

# The backbone of SECOND (Yan, Mao and Li, 2018), with OpenPCDet's settings for KITTI.
SECOND = (
    *submanifold_stages((4, 16, 16), rank=3),
    Stage(16, 32, Window((3, 3, 3), padding=(1, 1, 1), stride=(2, 2, 2))),
    *submanifold_stages((32, 32, 32), rank=3),
    Stage(32, 64, Window((3, 3, 3), padding=(1, 1, 1), stride=(2, 2, 2))),
    *submanifold_stages((64, 64, 64), rank=3),
    Stage(64, 64, Window((3, 3, 3), padding=(0, 1, 1), stride=(2, 2, 2))),
    *submanifold_stages((64, 64, 64), rank=3),
    Stage(64, 128, Window((3, 1, 1), padding=(0, 0, 0), stride=(2, 1, 1))),
)

S1 = [
    Case(
        "S1",
        f"SECOND's backbone on a scan, {how}, {SPCONV}",
        Inference(SECOND, STREET, optimized),
        must=Target(must),
        goal=Target(goal),
    )
    for how, optimized, must, goal in [
        ("as written", False, 3.3, 5.5),
        ("under optimize", True, 4.5, 7),
    ]
]

S2 = [
    Case(
        "S2",
        f"{name}, forward and backward, {PLAIN}",
        Training(stages, scans),
        must=Target(2.5),
        goal=Target(5),
    )
    for name, stages, scans in [
        ("SECOND's backbone", SECOND, STREET),
        ("4-D net on four scans", submanifold_stages((4, 16, 32, 32), rank=4), DRIVE),
    ]
]

S3 = Case(
    "S3",
    "depthwise 7 x 7, (8,96,56,56), 40% visible, forward and backward",
    VisiblePatches(Layer(96, 96, (56, 56), kernel=7, groups=96, batch=8), Blocks(0.4, 8)),
    must=Target(3.5),
    goal=Target(10),
)

# Ten times the sites may take twelve times the time and the memory.
S4 = Case(
    "S4",
    "SECOND's backbone on ten scans at once, against ours on one at a time",
    Scaling(SECOND, replace(STREET, names=NAMES[:1] * 10), most_growth=12),
    must=Target(0.84),
    goal=Target(1),
)

CASES = (*S1, *S2, S3, S4)
