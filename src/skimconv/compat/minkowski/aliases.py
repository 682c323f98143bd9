"""Registers this package under MinkowskiEngine's module names."""

import operator
import sys
from importlib import import_module

_SUBMODULES = ("MinkowskiFunctional", "MinkowskiOps", "modules", "modules.resnet_block", "utils")


def install() -> None:
    """Make `import MinkowskiEngine` and `import MinkowskiOps` find this package, in this process.

    Call it before anything imports MinkowskiEngine. Calling it again does nothing.
    """
    ours = import_module(__package__)
    if sys.modules.get("MinkowskiEngine") not in (None, ours):
        raise RuntimeError(
            "MinkowskiEngine is already imported, but install() must come before that"
        )
    sys.modules.update(MinkowskiEngine=ours, MinkowskiOps=ours.MinkowskiOps)
    for name in _SUBMODULES:
        sys.modules[f"MinkowskiEngine.{name}"] = operator.attrgetter(name)(ours)
