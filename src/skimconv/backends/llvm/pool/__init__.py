"""Pooling of any rank, a line at a time."""

import math

from torch import Tensor

from skimconv.backends.llvm.pool import passes
from skimconv.backends.torch.pool import is_global, tables_outweigh
from skimconv.core import memory
from skimconv.core.cache import Cache, lazy
from skimconv.core.layout import in_layout
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import Pool, Pooled
from skimconv.core.region import Region
from skimconv.jit.kernel import Launch

# These come from timing both on two x86 cores with PyTorch 2.13, in 1 to 4 dimensions.
_LONG_AXIS = 1 << 13  # whose lengths vary, and take long to plan for
_VECTOR_CHANNELS = 8  # from here on PyTorch's channels-last kernels run in vectors
_MUCH_OVERLAP = 16  # taps per input at which pooling axis by axis beats even those
_SHORTEST_LINE = 16  # on shorter rows of a channels-first map our kernels gain nothing
_FEWEST_TAPS = 1 << 14  # that repay a launch
_FEWEST_TRAINING_TAPS = 1 << 19  # that repay a derivative written in Python, about 0.25 ms

# Passes hold three numbers for each output of each axis, so few are kept for long axes.
_of_long_axes: Cache["PoolLines", list[passes.Pass]] = Cache(8)


def _beats_pytorch(problem: Pool) -> bool:
    """Where that has an operator. Training counts the backward pass too."""
    pooling, last = problem.pooling, problem.channels_last
    average, training, rank = problem.average, problem.training, len(pooling.axes)
    if training and problem.dtype.itemsize < 4:  # PyTorch would need float32 copies to add up in
        return True
    if is_global(pooling) and (average or not training):
        return last and not average  # PyTorch's reductions are slow only there
    if pooling.longest_axis > _LONG_AXIS:
        return False
    taps = math.prod(int(axis.windows().count.sum()) for axis in pooling.axes)
    if math.prod(problem.planes) * taps < (_FEWEST_TRAINING_TAPS if training else _FEWEST_TAPS):
        return False
    if taps >= _MUCH_OVERLAP * math.prod(pooling.input_shape) or (rank == 3 and average):
        return True
    if last and problem.planes[1] >= _VECTOR_CHANNELS:
        return rank == 1 and not average  # whose result PyTorch leaves channels-first
    if not last and pooling.input_shape[-1] < _SHORTEST_LINE:
        return not (training or average)
    if training:
        return rank == 3 or (rank == 2 and average)
    return average or rank > 1 or last


class PoolLines(Plan[Pool, Pooled, Pooled]):
    name, solves, skips = "pool_lines", Pool, False
    route, reason = "pool", "always the whole map"

    @staticmethod
    def estimate(problem: Pool, machine: Machine) -> Cost | None:
        return (
            None if tables_outweigh(problem) else Cost.flat(0.5 if _beats_pytorch(problem) else 2)
        )

    @lazy
    def _kept_passes(self) -> list[passes.Pass] | None:
        is_long = self.problem.pooling.longest_axis > _LONG_AXIS
        return None if is_long else passes.of_pooling(self.problem)

    @lazy
    def _unpool(self) -> tuple[Launch, int]:
        return passes.of_max_gradient(self.problem)

    def run(self, inputs: Pooled, out: Tensor | None, region: Region | None) -> Pooled:
        problem, last = self.problem, self.problem.channels_last
        x, carried = in_layout(inputs[0], last), inputs[1]
        if carried is not None:  # an index outside its window may be ignored, and one outside x is
            (launch, tasks), wide = self._unpool, memory.wide_dtype(x)
            grad_x = memory.empty(x, problem.shape, last, wide)
            launch(tasks, grad=x, indices=in_layout(carried, last), grad_x=grad_x)
            return grad_x.to(x.dtype), None
        found = self._kept_passes or _of_long_axes.obtain(self, lambda: passes.of_pooling(problem))
        for each in found:
            y, indices = memory.empty(x, each.shape, last, each.dtype), None
            if each.index_dtype is not None:
                indices = memory.empty(x, each.shape, last, each.index_dtype)
            each.launch(each.tasks, x=x, out=y, carried=carried, indices=indices)
            x, carried = y, indices
        return x, carried
