"""A pruned weight on tiles of outputs: each non-zero multiplies vectors of positions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from skimconv.backends.adapters import ByAdjoint
from skimconv.backends.llvm import plan
from skimconv.backends.llvm.plan import KernelPlan, Work
from skimconv.backends.llvm.pruned import blocking
from skimconv.backends.llvm.pruned.launches import TileLaunch
from skimconv.core import memory
from skimconv.core.cache import lazy
from skimconv.core.layout import dense_spec, spec_of
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost
from skimconv.core.problem import Conv, ConvInputs, GradientInputs
from skimconv.core.region import Region
from skimconv.geometry import Axis
from skimconv.jit.links import Link
from skimconv.operands.pattern import Pattern

_MOST_LAUNCHES = 256  # kept with each pattern
_FEWEST_THINNED = 1 << 21  # elements; a smaller input does not repay a call into PyTorch
_MOST_PHASES = 64  # of a transposed stride, each of which is packed and launched on its own
_PACKING_CYCLES = 400  # for each non-zero, and 10,000 times to start
_TILE_SLOWNESS, _ELEMENT_CYCLES, _VALUE_CYCLES = 2.0, 0.3, 2.5
_WIDENING_CYCLES = 3.0  # for each 16-bit value, which cannot be read where it lies
_TRANSPOSE_CYCLES = 1.2  # for each element of a patch or a tile
_VALUES_SLOWNESS = 2.4  # of their gradient


def _cost(conv: Conv, machine: Machine, slowness: float = 1) -> Cost | None:
    geometry, (batch, inputs), outputs = conv.geometry, conv.x.shape[:2], conv.out.shape[1]
    if conv.nonzeros is None or not conv.is_zero_padded or geometry.most_phases > _MOST_PHASES:
        return None
    cycles = _ELEMENT_CYCLES * (conv.x.elements + conv.out.elements)
    is_flat = conv.x.is_planar and geometry.taps == 1 and conv.x.shape[2:] == conv.out.shape[2:]
    lanes, transposing = machine.lanes(conv.x.dtype), 0 if is_flat else _TRANSPOSE_CYCLES
    for phase in geometry.phases():
        own = conv.nonzeros * phase.taps // geometry.taps
        tiled = blocking.choose_tiling(
            phase, batch, lanes, False, inputs, outputs, own, min(phase.taps, own)
        )
        cycles += _TILE_SLOWNESS * blocking.cycles(tiled, lanes, inputs, outputs, own)
        copied = inputs * tiled.slots + outputs * tiled.positions
        cycles += transposing * copied * max(tiled.tiles, lanes)
    once = (_VALUE_CYCLES + _WIDENING_CYCLES * (conv.x.dtype.itemsize == 2)) * conv.nonzeros
    # A pattern with fewer non-zeros than taps is a signal rather than a layer, and seldom reused.
    if conv.nonzeros < geometry.taps:
        once += _PACKING_CYCLES * (conv.nonzeros + 10_000)
    return plan.cost(conv, machine, cycles * slowness, once, geometry.most_phases)


def _phases(
    key: object, conv: Conv, machine: Machine, pattern: Pattern | None, for_values: bool = False
) -> list[TileLaunch]:
    """They hold the pattern's packing, so they are kept with it and not with the plan."""
    assert pattern is not None
    kept = pattern.kept("launches", _MOST_LAUNCHES)
    found: list[TileLaunch] | None = kept.get(key)
    if found is None:
        phases = conv.geometry.phases()
        found = kept.put(
            key, [TileLaunch(conv, machine, pattern, each, for_values) for each in phases]
        )
    return found


class PrunedTiles(KernelPlan):
    name, route, prefers_planar = "pruned_tiles", "pruned", True

    @staticmethod
    def estimate(problem: Conv, machine: Machine) -> Cost | None:
        return _cost(problem, machine)

    def terms(self, inputs: ConvInputs, region: Region) -> Sequence[tuple[Region, float]]:
        return [(_phases(self, self.problem, self.machine, inputs.pattern)[0].touched(region), 1)]

    @lazy
    def _thinned(self) -> "PrunedTiles | None":
        """A planar input that one tap meets at a stride is thinned once, not by each slice."""
        conv, x, axes = self.problem, self.problem.x, self.problem.geometry.axes
        if conv.geometry.taps > 1 or conv.geometry.transposed or x.strides[-1] != 1:
            return None
        is_padded = any(axis.before or axis.after > 0 for axis in axes)
        if is_padded or axes[-1].stride == 1 or x.elements < _FEWEST_THINNED:
            return None
        thinned = tuple(Axis(axis.output, axis.output, 1, 1, 1, 0) for axis in axes)
        met = dense_spec((*x.shape[:2], *conv.out.shape[2:]), False, x.dtype)
        problem = replace(conv, x=met, geometry=conv.geometry._replace(axes=thinned))
        return PrunedTiles(problem, self.machine)

    def work(self, inputs: ConvInputs, out: Tensor, region: Region | None) -> Iterator[Work]:
        x, values, bias, pattern, residual, *_ = inputs
        if region is None and self._thinned is not None:
            steps = (slice(0, a.output * a.stride, a.stride) for a in self.problem.geometry.axes)
            met = x[(slice(None), slice(None), *steps)]
            x = memory.empty(x, met.shape, False).copy_(met)
            yield from self._thinned.work(inputs._replace(x=x), out, None)
            return
        tensors = {
            "x": x,
            "out": out,
            "values": values.contiguous(),
            "bias": bias,
            "residual": residual,
        }
        for phase in _phases(self, self.problem, self.machine, pattern):
            yield phase.work(region, tensors)

    def launches(
        self, inputs: ConvInputs, out: Tensor, region: Region | None = None
    ) -> Sequence[Link] | None:
        is_thinned = region is None and self._thinned is not None
        return None if is_thinned else super().launches(inputs, out, region)


class PrunedGradients(ByAdjoint):
    name = "pruned_tiles"

    @staticmethod
    def estimate_weight(conv: Conv, machine: Machine) -> Cost | None:
        return _cost(conv, machine, _VALUES_SLOWNESS)

    def _launches(self, inputs: GradientInputs) -> list[TileLaunch]:
        conv = replace(self.problem.conv, out=spec_of(inputs.grad))
        return _phases((self, conv.out), conv, self.machine, inputs.pattern, for_values=True)

    def share(self, inputs: GradientInputs, region: Region) -> float:
        return self._launches(inputs)[0].touched(region).share or 0.0

    def of_weight(self, inputs: GradientInputs, region: Region | None) -> Tensor:
        (grad, x, values, _), phases = inputs, self._launches(inputs)
        parts = max(phase.parts(region) for phase in phases)
        sums = x.new_zeros((parts, len(values)), dtype=memory.wide_dtype(x))
        for phase in phases:
            launch, tasks, arguments = phase.work(region, {"x": x, "out": grad, "sums": sums})
            assert isinstance(tasks, int)
            launch(tasks, **arguments)
        return (sums[0] if parts == 1 else sums.sum(0)).to(x.dtype)
