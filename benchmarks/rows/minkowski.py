"""S5: a model written for MinkowskiEngine."""

from benchmarks.case import Case
from benchmarks.rows.sparse import NAMES, PLAIN
from benchmarks.workloads.minkunet import Segmentation
from benchmarks.workloads.scans import Scans

STREET = Scans(NAMES[:1], voxel=(0.05, 0.05, 0.05), spatial_shape=(80, 1600, 1408))
# MinkUNet34C: the width and the number of residual blocks of each stage.
WIDTHS, DEPTHS = (32, 64, 128, 256, 256, 128, 96, 96), (2, 3, 4, 6, 2, 2, 2, 2)

CASES = tuple(
    Case(
        "S5",
        f"MinkUNet34C on a scan, {how}, {PLAIN}",
        Segmentation(STREET, WIDTHS, DEPTHS, optimized),
    )
    for how, optimized in [("as written", False), ("under optimize", True)]
)
