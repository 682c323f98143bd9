"""llvmlite's binding, as `llvm`. If it cannot be imported, its first use raises instead."""

import importlib
from typing import Any, NoReturn

from skimconv.core.failure import kernel_error


class _Absent:
    def __init__(self, cause: Exception) -> None:
        self._cause = cause

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # asked by tools that inspect every module's globals
            raise AttributeError(name)
        raise kernel_error("llvmlite cannot be imported", self._cause) from self._cause


def _imported() -> Any:
    try:
        return importlib.import_module("llvmlite.binding")
    except Exception as error:  # noqa: BLE001  (it also loads a library, and checks versions)
        return _Absent(error)


llvm = _imported()
