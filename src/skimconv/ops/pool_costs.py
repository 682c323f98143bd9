"""Which backend "auto" takes for a pooling on the CPU.

The limits come from timing both on two x86 cores with PyTorch 2.13, in 1 to 4 dimensions.
"""

import functools
import math

from skimconv.backends.llvm.pool import LONG_AXIS
from skimconv.backends.torch.pool import is_global, is_native
from skimconv.geometry import Pooling

_VECTOR_CHANNELS = 8  # from here on PyTorch's channels-last kernels run in vectors
_MUCH_OVERLAP = 16  # taps per input at which pooling axis by axis beats even those
_SHORTEST_LINE = 16  # on shorter rows of a channels-first map our kernels gain nothing
_FEWEST_TAPS = 1 << 14  # that repay a launch
_FEWEST_TRAINING_TAPS = 1 << 19  # that repay a derivative written in Python, about 0.25 ms


@functools.lru_cache(maxsize=1024)
def llvm_is_faster(
    pooling: Pooling, batch: int, channels: int, channels_last: bool, average: bool, training: bool
) -> bool:
    """`training` counts the backward pass too, and for a maximum the indices that it needs."""
    if is_global(pooling) and (average or not training):
        return channels_last and not average  # PyTorch's reductions are slow only there
    if not is_native(pooling, average):
        return True
    if max(pooling.input_shape) > LONG_AXIS:  # whose lengths vary, and take long to plan for
        return False
    rank, inputs = len(pooling.axes), math.prod(pooling.input_shape)
    taps = math.prod(int(axis.windows().count.sum()) for axis in pooling.axes)
    if batch * channels * taps < (_FEWEST_TRAINING_TAPS if training else _FEWEST_TAPS):
        return False
    if taps >= _MUCH_OVERLAP * inputs or (rank == 3 and average):
        return True
    if channels_last and channels >= _VECTOR_CHANNELS:
        return rank == 1 and not average  # whose result PyTorch leaves channels-first
    if not channels_last and pooling.input_shape[-1] < _SHORTEST_LINE:
        return not (training or average)
    if training:
        return rank == 3 or (rank == 2 and average)
    return average or rank > 1 or channels_last
