"""Tensors that Python holds until they move: a stream's frames, and maps outside a chain."""

from collections.abc import Sequence

import torch
from torch import Tensor

from skimconv.backends.llvm.region.following import FEW_CHANNELS
from skimconv.backends.torch.region import TorchRegion, follow_rms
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

    def follow(
        self, x: Tensor, within: Region | None, hold: Hold, kind: type[Region]
    ) -> tuple[bool, Region | None]:
        """Whether anything changed, and where. Outside `within`, `x` is as it last was."""
        if not self._value.is_map:
            has_changed = not kind.counts_on_host or x.is_meta or not torch.equal(x, self.tensor)
            self.tensor.copy_(x)
            return has_changed, None
        if hold.measure != "largest":
            changed = kind(follow_rms(x, self.tensor, hold))
        elif self._value.suits_kernels:
            changed = kind.follow(x, within, self.tensor, hold.threshold)
        else:
            changed = kind(TorchRegion.follow(x, within, self.tensor, hold.threshold).flags)
        if x.is_meta or changed.share == 1:
            return True, None
        return not is_empty(changed), changed


def changes_of(
    frames: Sequence[Held], inputs: Sequence[Tensor], threshold: float, kind: type[Region]
) -> dict[int, Region | None]:
    """Takes the inputs in. Those that changed, by number."""
    pairs = zip(frames, inputs, strict=True)
    found = [frame.follow(x, None, Hold(threshold), kind) for frame, x in pairs]
    return {n: region for n, (has_changed, region) in enumerate(found) if has_changed}
