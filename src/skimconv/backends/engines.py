"""The primitives of a backend by its name. Like-named functions take the same arguments."""

import functools
import importlib
from types import ModuleType
from typing import NamedTuple, Protocol

from torch import Tensor


class Rows(Protocol):
    """The active positions of a mask, as a backend's `ActiveRows` holds them."""

    flags: Tensor  # contiguous booleans [N, 1, *spatial]

    @property
    def share(self) -> float | None:
        """None where the count stays on the device."""


class Engine(NamedTuple):
    rows: ModuleType  # ActiveRows(flags)
    grow: ModuleType  # Growth(shape, spans)(flags)
    pixels: ModuleType  # affine, hold
    gather: ModuleType  # conv
    gather_gradients: ModuleType  # gradients
    depthwise: ModuleType  # suits, conv, gradients
    pruned: ModuleType  # conv, gradients
    pool: ModuleType
    sparse: ModuleType
    blocks: ModuleType


_FILES = {"gather": "conv", "gather_gradients": "conv", "rows": "region", "grow": "region"}
_FILES["pixels"] = "pointwise"
# Plain PyTorch gathers in one way for any groups, and its `conv` is the dense one.
_TORCH_FILES = _FILES | dict.fromkeys(["gather", "gather_gradients", "depthwise"], "unfolded")


@functools.cache
def engine(backend: str) -> Engine:
    """Of a resolved backend. "auto" has the CPU's kernels and "timed" the GPU's."""
    package = {"auto": "llvm", "timed": "triton"}.get(backend, backend)
    files = _TORCH_FILES if package == "torch" else _FILES
    if package == "llvm":
        files = files | {"gather_gradients": "conv.gradients"}
    names = (f"skimconv.backends.{package}.{files.get(each, each)}" for each in Engine._fields)
    return Engine(*map(importlib.import_module, names))
