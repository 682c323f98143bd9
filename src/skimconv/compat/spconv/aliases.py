"""Registers this package under spconv's module names."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType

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
    if sys.modules.get("spconv.pytorch") is ours:
        return
    if sys.modules.get("spconv") is not None:
        raise RuntimeError("spconv is already imported, but install() must come before that")
    members = {"pytorch": ours, "constants": constants, "core": core, "utils": utils}
    vars(_package("spconv", members)).update(__version__=_VERSION, ConvAlgo=core.ConvAlgo)
    sys.modules.update({f"spconv.pytorch.{name}": getattr(ours, name) for name in _SUBMODULES})
    if sys.modules.get("cumm") is None:  # the real one's tensors serve as well
        _package("cumm", {"tensorview": tensorview})


def _package(name: str, submodules: dict[str, ModuleType]) -> ModuleType:
    package = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(package).update(submodules)
    sys.modules.update({f"{name}.{child}": module for child, module in submodules.items()})
    return package
