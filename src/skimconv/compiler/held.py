"""Tensors that Python holds until they move: a stream's frames, and maps outside a chain."""

from collections.abc import Sequence

import torch
from torch import Tensor

from skimconv.backends.llvm.region.following import FEW_CHANNELS
from skimconv.backends.torch.region import TorchRegion
from skimconv.compiler.graph import Value
from skimconv.compiler.regions import is_empty
from skimconv.core import memory
from skimconv.core.operations import Hold
from skimconv.core.region import Region


class Held:
    """A tensor without spatial axes has no pixels, and is followed exactly."""

    def __init__(self, first: Tensor, is_frame: bool = True) -> None:
        self._value = value = Value.like(first)
        is_narrow = is_frame and value.is_map and first.is_cpu and first.shape[1] <= FEW_CHANNELS
        is_last = value.is_map and not (is_narrow and first.is_contiguous())
        with torch.inference_mode(False):
            self.tensor = memory.empty(first, first.shape, is_last)
        self.tensor.copy_(first)
        self._squares: tuple[Tensor, Tensor] | None = None  # as `Region.measure` gives them

    def follow(
        self, x: Tensor, within: Region | None, hold: Hold, kind: type[Region]
    ) -> tuple[bool, Region | None]:
        """Whether anything changed, and where. Outside `within`, `x` is as it last was."""
        if not self._value.is_map:
            has_changed = not kind.counts_on_host or x.is_meta or not torch.equal(x, self.tensor)
            self.tensor.copy_(x)
            return has_changed, None
        if hold.measure != "largest":
            changed = self._follow_rms(x, within, hold, kind)
        elif self._value.suits_kernels:
            changed = kind.follow(x, within, self.tensor, hold.threshold)
        else:
            changed = kind(TorchRegion.follow(x, within, self.tensor, hold.threshold).flags)
        if x.is_meta or changed.share == 1:
            return True, None
        return not is_empty(changed), changed

    def _follow_rms(
        self, x: Tensor, within: Region | None, hold: Hold, kind: type[Region]
    ) -> Region:
        """Every pixel's error is compared, since the scale moves."""
        if self._squares is None:
            shape, dtype, within = self._value.mask_shape, memory.wide_dtype(x), None
            with torch.inference_mode(False):
                self._squares = x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=dtype)
        energies, errors = self._squares
        kind.measure(x, within, self.tensor, energies, errors)
        limit: Tensor | float = hold.threshold**2
        if hold.measure == "relative":
            limit = limit * energies.mean([*range(1, x.ndim)], keepdim=True).nan_to_num_(0, 0)
        changed = kind(~(errors <= limit))
        changed.copy(x, self.tensor)
        errors.masked_fill_(changed.flags, 0)
        return changed


def changes_of(
    frames: Sequence[Held], inputs: Sequence[Tensor], threshold: float, kind: type[Region]
) -> dict[int, Region | None]:
    """Takes the inputs in. Those that changed, by number."""
    pairs = zip(frames, inputs, strict=True)
    found = [frame.follow(x, None, Hold(threshold), kind) for frame, x in pairs]
    return {n: region for n, (has_changed, region) in enumerate(found) if has_changed}
