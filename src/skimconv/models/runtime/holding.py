"""A tensor whose pixels follow another's only when that has moved far enough."""

import torch
from torch import Tensor

from skimconv.backends.llvm import pixels
from skimconv.backends.llvm.rows import ActiveRows
from skimconv.models.graph import Value
from skimconv.models.runtime.regions import Region, widened
from skimconv.operands import allocate


class Held:
    """A tensor without spatial axes has no pixels, and is followed exactly."""

    def __init__(self, first: Tensor) -> None:
        self._value = Value.like(first)
        with torch.inference_mode(False):
            self.tensor = allocate.empty(first, first.shape, self._value.is_map)
        self.tensor.copy_(first)

    def follow(
        self, x: Tensor, within: Region, threshold: float, backend: str
    ) -> tuple[bool, Region]:
        """Whether anything changed, and where. Outside `within`, `x` is as it last was."""
        if not self._value.is_map:
            has_changed = not torch.equal(x, self.tensor)
            self.tensor.copy_(x)
            return has_changed, None
        if backend != "torch" and self._value.suits_kernels:
            flags = pixels.hold(x, within, self.tensor, threshold)
        else:
            wide = (
                allocate.wide_dtype(x) if x.is_floating_point() or x.is_complex() else torch.int64
            )
            is_near = ((x.to(wide) - self.tensor.to(wide)).abs() <= threshold) | (x == self.tensor)
            flags = ~is_near.all(1, keepdim=True)
            torch.where(flags, x, self.tensor, out=self.tensor)
        if backend == "torch":
            return not x.is_cpu or bool(flags.any()), None  # asking a device would stall it
        changed = ActiveRows(flags)
        return changed.count > 0, widened(changed)
