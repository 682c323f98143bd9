"""Registers this package under spconv's module names."""

import sys
from importlib import import_module

from skimconv.compat.aliasing import is_installed, register, register_new
from skimconv.compat.spconv import constants, core, tensorview, utils

# The release that is imitated. OpenPCDet parses it as a number, so it can have no suffix.
_VERSION = "2.3.8"
_SUBMODULES = (
    "constants",
    "conv",
    "core",
    "functional",
    "modules",
    "ops",
    "pool",
    "tables",
    "utils",
)


def install() -> None:
    """Make `import spconv` and `import cumm.tensorview` find this package, in this process.

    Call it before anything imports spconv. Calling it again does nothing.
    """
    ours = import_module(__package__)
    if is_installed("spconv.pytorch", ours):
        return
    members = {"pytorch": ours, "constants": constants, "core": core, "utils": utils}
    register_new("spconv", members, __version__=_VERSION, ConvAlgo=core.ConvAlgo)
    register("spconv.pytorch", ours, {name: getattr(ours, name) for name in _SUBMODULES})
    if sys.modules.get("cumm") is None:  # the real one's tensors serve as well
        register_new("cumm", {"tensorview": tensorview})
