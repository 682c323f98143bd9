"""Lets `import` find a drop-in under the names of the library that it stands for."""

import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType


def is_installed(name: str, ours: ModuleType) -> bool:
    """Whether `name` leads to `ours`. Raises if the original was imported first."""
    if sys.modules.get(name) is ours:
        return True
    library = name.partition(".")[0]
    if sys.modules.get(library) is not None:
        raise RuntimeError(f"{library} is already imported, but install() must come before that")
    return False


def register(name: str, package: ModuleType, submodules: Mapping[str, ModuleType]) -> None:
    sys.modules[name] = package
    sys.modules.update({f"{name}.{child}": module for child, module in submodules.items()})


def register_new(name: str, submodules: Mapping[str, ModuleType], **members: object) -> None:
    """A package that holds nothing else."""
    package = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(package).update(submodules, **members)
    register(name, package, submodules)
