"""Registers this package under MinkowskiEngine's module names."""

import sys
from importlib import import_module

from skimconv.compat.aliasing import is_installed, register
from skimconv.compat.minkowski import functional, modules, ops, utils

# Programs import classes from the files that define them. The package stands in for each.
_FILES = (
    "MinkowskiBroadcast",
    "MinkowskiChannelwiseConvolution",
    "MinkowskiCommon",
    "MinkowskiConvolution",
    "MinkowskiCoordinateManager",
    "MinkowskiKernelGenerator",
    "MinkowskiNetwork",
    "MinkowskiNonlinearity",
    "MinkowskiNormalization",
    "MinkowskiPooling",
    "MinkowskiPruning",
    "MinkowskiSparseTensor",
    "MinkowskiTensor",
    "MinkowskiTensorField",
    "MinkowskiUnion",
)


def install() -> None:
    """Make `import MinkowskiEngine` and `import MinkowskiOps` find this package, in this process.

    Call it before anything imports MinkowskiEngine. Calling it again does nothing.
    """
    ours = import_module(__package__)
    if is_installed("MinkowskiEngine", ours):
        return
    files = dict.fromkeys(_FILES, ours) | {"MinkowskiFunctional": functional, "MinkowskiOps": ops}
    packages = {"modules": modules, "modules.resnet_block": modules.resnet_block, "utils": utils}
    register("MinkowskiEngine", ours, files | packages)
    sys.modules.update(files)  # MinkowskiEngine puts its own folder on the path
