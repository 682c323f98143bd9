"""A tensor whose pixels follow another's only when that has moved far enough."""

import torch
from torch import Tensor

from skimconv.backends.engines import engine
from skimconv.models.graph import Value
from skimconv.models.runtime.regions import NEVER_WAITING, Region, exact_region, is_empty, widened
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
            has_changed = backend in NEVER_WAITING or x.is_meta or not torch.equal(x, self.tensor)
            self.tensor.copy_(x)
            return has_changed, None
        pixels = engine(backend if self._value.suits_kernels else "torch").pixels
        changed = exact_region(pixels.hold(x, within, self.tensor, threshold), engine(backend))
        return not is_empty(changed), widened(changed)
