"""Algorithms that turn a problem into one that another algorithm takes, on any backend."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from skimconv.backends.torch import dense
from skimconv.backends.torch.padding import pad, unpad
from skimconv.backends.torch.pruned import is_huge
from skimconv.core import memory
from skimconv.core.cache import Cache, lazy
from skimconv.core.layout import TensorSpec, dense_spec, in_layout, spec_of
from skimconv.core.machine import Machine
from skimconv.core.plan import Algorithm, Choice, Cost, Plan, estimate
from skimconv.core.problem import (
    MOST_CONTRAST,
    Conv,
    ConvGradients,
    ConvInputs,
    Fused,
    GradientInputs,
    Gradients,
    Mode,
)
from skimconv.core.region import Growth, Region
from skimconv.geometry.windows import of_convolution
from skimconv.jit.links import Link
from skimconv.operands.pattern import Pattern
from skimconv.operands.pruned import PrunedWeight

_CALL_SECONDS = 30e-6  # of one more step before the kernel
_COPY_CYCLES = 2.5  # for each element
_CLEAR_CYCLES, _PLACE_CYCLES = 1.5, 3.0  # for each element of a dense weight, and each non-zero
_AGES = 1e3  # seconds


class Adapter(Plan[Conv | ConvGradients, Any, Any]):
    """A step before a convolution or its gradients. `adapted` says what is then left to do."""

    solves: ClassVar[type | tuple[type, ...]] = Conv, ConvGradients

    @staticmethod
    def adapted(conv: Conv, machine: Machine) -> tuple[Conv, float] | None:
        """Also the seconds that the step takes."""
        raise NotImplementedError

    @classmethod
    def _inner(cls, problem: Conv | ConvGradients, machine: Machine) -> tuple[Any, float] | None:
        conv = problem if isinstance(problem, Conv) else problem.conv
        known, key = conv.adapted, (cls, machine)
        if key not in known:  # which every inner algorithm asks for
            known[key] = cls.adapted(conv, machine)
        if (found := known[key]) is None or conv is problem:
            return found
        assert isinstance(problem, ConvGradients)
        return ConvGradients(found[0], problem.wanted), 2 * found[1]

    @classmethod
    def estimate(
        cls, problem: Conv | ConvGradients, machine: Machine, inner: Algorithm, *_: object
    ) -> Cost | None:
        if not isinstance(problem, inner.solves) or not (found := cls._inner(problem, machine)):
            return None
        cost = estimate(inner, found[0], machine)
        return cost and cost.plus(found[1])

    def __init__(self, problem: Conv | ConvGradients, machine: Machine, inner: Algorithm) -> None:
        super().__init__(problem, machine)
        found = self._inner(problem, machine)
        assert found is not None
        self.inner = plan = inner.prepare(found[0], machine)
        self.route, self.reason = plan.route, plan.reason
        self.skips, self.prefers_planar = plan.skips, plan.prefers_planar
        self.allocates, self.mixes = plan.allocates, plan.mixes

    def terms(self, inputs: Any, region: Region) -> Sequence[tuple[Region, float]]:
        return self.inner.terms(inputs, region)

    def share(self, inputs: Any, region: Region) -> float:
        return self.inner.share(inputs, region)


class Padded(Adapter):
    """Any other padding than zeros, as a copy."""

    name = "padded({0.name})"

    @staticmethod
    def adapted(conv: Conv, machine: Machine) -> tuple[Conv, float] | None:
        if conv.is_zero_padded:
            return None
        x, geometry = conv.x, conv.geometry.padded()
        padded = dense_spec((*x.shape[:2], *geometry.input_shape), x.is_channels_last, x.dtype)
        seconds = _CALL_SECONDS + machine.seconds(2 * _COPY_CYCLES * padded.elements)
        return replace(conv, x=padded, geometry=geometry), seconds

    def run(self, inputs: Any, out: Tensor | None, region: Region | None) -> Any:
        conv = self.problem if isinstance(self.problem, Conv) else self.problem.conv
        x = in_layout(pad(inputs.x, conv.geometry), conv.x.is_channels_last)
        result = self.inner.run(inputs._replace(x=x), out, region)
        if conv is self.problem or result[0] is None:
            return result
        return unpad(result[0], conv.geometry).clone(), *result[1:]


def _to_dense(values: Tensor, pattern: Pattern) -> Tensor:
    return PrunedWeight(pattern, values).to_dense()


def least_spread_density(dtype: torch.dtype, machine: Machine) -> float:
    """From here on a weight is quicker made by whole vectors than by placing each non-zero."""
    if dtype.itemsize > 4 or machine.vector_bytes < 32:  # no one instruction permutes those
        return math.inf
    return 0.1 if machine.expands else 0.25


class Densified(Adapter):
    """A pruned weight as a dense one: on every call, unless it never changes."""

    name = "densified({0.name})"

    @staticmethod
    def adapted(conv: Conv, machine: Machine) -> tuple[Conv, float] | None:
        if conv.nonzeros is None:
            return None
        if conv.mode is Mode.CALL and is_huge(conv.weight.shape, conv.nonzeros, conv.geometry):
            return None
        elements = conv.weight.elements
        placed = min(conv.nonzeros, least_spread_density(conv.x.dtype, machine) * elements)
        cleared = elements * min(conv.x.dtype.itemsize / 4, 1)
        cycles = _CLEAR_CYCLES * cleared + _PLACE_CYCLES * placed
        if elements > 1 << 22:  # it goes through fresh pages and main memory
            cycles *= 3
        seconds = _CALL_SECONDS + machine.seconds(cycles) if conv.mode is Mode.CALL else 0
        return replace(conv, nonzeros=None), seconds

    def __init__(
        self,
        problem: Conv | ConvGradients,
        machine: Machine,
        inner: Algorithm,
        densify: Callable[[Tensor, Pattern], Tensor] = _to_dense,
    ) -> None:
        super().__init__(problem, machine, inner)
        self._densify, self.spills = densify, self.inner.spills

    def _dense(self, inputs: Any) -> Any:
        packed = getattr(inputs, "packed", None)
        weight = None if packed is None else packed.get("dense")
        if weight is None:
            weight = self._densify(inputs.weight, inputs.pattern)
            if packed is not None:
                packed["dense"] = weight
        return inputs._replace(weight=weight, pattern=None)

    def run(self, inputs: Any, out: Tensor | None, region: Region | None) -> Any:
        result = self.inner.run(self._dense(inputs), out, region)
        if isinstance(self.problem, Conv) or result[1] is None:
            return result
        return result[0], result[1].take(inputs.pattern.positions), result[2]

    def launches(
        self, inputs: Any, out: Tensor, region: Region | None = None
    ) -> Sequence[Link] | None:
        return self.inner.launches(self._dense(inputs), out, region)


class Everywhere(Plan[Conv, ConvInputs, Tensor]):
    """Computes the whole map, and then clears what lies outside the region."""

    name, solves, skips = "everywhere({0.name})", Conv, False

    @staticmethod
    def estimate(problem: Conv, machine: Machine, inner: Algorithm) -> Cost | None:
        if problem.is_into or problem.mode not in (Mode.CALL, Mode.WHOLE):
            return None
        cost = estimate(inner, problem, machine)
        return cost and Cost(math.inf, cost.whole + dense.masking(problem, machine), 0)

    def __init__(self, problem: Conv, machine: Machine, inner: Algorithm) -> None:
        super().__init__(problem, machine)
        self._inner = inner.prepare(problem, machine)
        self.route, self.reason = self._inner.route, "skipping would cost more than it saves"

    def run(self, inputs: ConvInputs, out: Tensor | None, region: Region | None) -> Tensor:
        return dense.delivered(self._inner.run(inputs, None, None), self.problem, None, region)


class AroundOutliers(dense.Dense):
    """PyTorch's convolution for a stream, which later recomputes only an outlier's own windows.

    PyTorch may mix in inputs from beyond a window, so it sees no outlier, and their windows are
    left to a direct algorithm.
    """

    name, mixes = "torch_around_outliers", False

    @staticmethod
    def estimate(problem: Conv, machine: Machine, *_: object) -> Cost | None:
        if problem.mode is not Mode.STREAM:
            return None
        cost = dense.Dense.estimate(replace(problem, mode=Mode.WHOLE), machine)
        return cost and cost.plus(_CALL_SECONDS + machine.seconds(problem.x.elements))

    def __init__(
        self, problem: Conv, machine: Machine, direct: Algorithm, region: type[Region]
    ) -> None:
        super().__init__(problem, machine)
        self._direct, self._region = direct.prepare(problem, machine), region

    @lazy
    def _reached(self) -> Growth:
        spans = [axis.windows() for axis in of_convolution(self.problem.geometry)]
        return self._region.growth(self.problem.x.mask_shape, spans)

    def run(self, inputs: ConvInputs, out: Tensor | None, region: Region | None) -> Tensor:
        flags = _outliers(inputs.x)
        if flags is None or (outliers := self._region(flags)).share == 0:
            return super().run(inputs, out, region)
        out = super().run(inputs._replace(x=torch.where(flags, 0, inputs.x)), out, region)
        result: Tensor = self._direct.run(inputs, out, self._region(self._reached(outliers.flags)))
        return result


def _outliers(x: Tensor) -> Tensor | None:
    """The pixels that are not finite, or far above the geometric mean of those that are not 0."""
    # oneDNN sums directly. Without it PyTorch may take NNPACK, which has Winograd's algorithm.
    is_direct = x.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if x.is_meta or (is_direct and x.sum(dtype=memory.wide_dtype(x)).isfinite()):
        return None
    bits = x.abs().amax(1, keepdim=True).to(memory.wide_dtype(x)).log2()
    usual = bits.where(bits.isfinite(), torch.nan).nanmean().nan_to_num(0)
    return ~(bits <= usual + math.log2(MOST_CONTRAST))


class ByAdjoint(Plan[ConvGradients, GradientInputs, Gradients]):
    """The input's gradient is a convolution too, at the inputs that the region reaches.

    The cheapest of the `forward` algorithms computes it. A subclass gives the weight's.
    """

    solves = ConvGradients

    @classmethod
    def estimate(
        cls, problem: ConvGradients, machine: Machine, forward: Sequence[Algorithm]
    ) -> Cost | None:
        conv = problem.conv
        if not conv.is_zero_padded or (own := cls.estimate_weight(conv, machine)) is None:
            return None
        parts = [own if problem.wanted[1] else Cost.flat(0)]
        if problem.wanted[0]:
            costs = Choice(problem.adjoint(conv.out), machine, forward).costs.values()
            if not costs:
                return None
            parts.append(min(costs))
        return Cost(*map(sum, zip(*parts, strict=True)))

    @staticmethod
    def estimate_weight(conv: Conv, machine: Machine) -> Cost | None:
        raise NotImplementedError

    def __init__(
        self, problem: ConvGradients, machine: Machine, forward: Sequence[Algorithm]
    ) -> None:
        super().__init__(problem, machine)
        self._forward = forward
        self._adjoints: Cache[TensorSpec, Choice[ConvInputs, Tensor]] = Cache(2)
        self._growth: Growth | None = None

    def run(self, inputs: GradientInputs, out: Tensor | None, region: Region | None) -> Gradients:
        for_x, for_weight, for_bias = self.problem.wanted
        inputs = inputs._replace(grad=self.cleared(inputs.grad, region))
        return (
            self.of_input(inputs, region) if for_x else None,
            self.of_weight(inputs, region) if for_weight else None,
            dense.bias_gradient(inputs.grad) if for_bias else None,
        )

    def cleared(self, grad: Tensor, region: Region | None) -> Tensor:
        """With zeros outside the region."""
        if region is None:
            return grad
        result = memory.zeros(grad, grad.shape, self.problem.conv.x.is_channels_last)
        region.copy(grad, result)
        return result

    def of_input(self, inputs: GradientInputs, region: Region | None) -> Tensor:
        """`grad` has been `cleared`."""
        if region is not None:
            if self._growth is None:
                spans = [axis.readers() for axis in of_convolution(self.problem.conv.geometry)]
                self._growth = region.growth(region.flags.shape, spans)
            region = type(region)(self._growth(region.flags))
        grad = spec_of(inputs.grad)
        adjoint = self._adjoints.obtain(
            grad, lambda: Choice(self.problem.adjoint(grad), self.machine, self._forward)
        )
        operands = ConvInputs(inputs.grad, inputs.weight, None, inputs.pattern)
        return adjoint.run(operands, None, region)

    def of_weight(self, inputs: GradientInputs, region: Region | None) -> Tensor:
        """`grad` has been `cleared`, so its strides may not be the problem's."""
        raise NotImplementedError


class LastResort:
    """An algorithm of PyTorch's, only where no kernel applies. An endless one is never timed."""

    def __init__(self, inner: Algorithm, seconds: float = _AGES) -> None:
        self._seconds = seconds
        self._inner, self.name, self.solves = inner, inner.name, inner.solves
        self.prepare = inner.prepare

    def estimate(self, problem: object, machine: Machine) -> Cost | None:
        return (cost := self._inner.estimate(problem, machine)) and cost.plus(self._seconds)


class OneByOne(Plan[Fused, Sequence[Any], Tensor]):
    """The parts of a fused problem, for tensors whose strides its own kernel does not take."""

    name, solves, route, reason = "one_by_one", Fused, "gather", "dense weight"
    mixes = True

    @staticmethod
    def estimate(problem: Fused, machine: Machine, *_: object) -> Cost:
        return Cost.flat(_AGES)

    def __init__(self, problem: Fused, machine: Machine, algorithms: Sequence[Algorithm]) -> None:
        super().__init__(problem, machine)
        self._choices: list[Choice[Any, Tensor]] = [
            Choice(part, machine, algorithms) for part in problem.parts
        ]

    def _steps(self, inputs: Sequence[Any], out: Tensor) -> Iterator[tuple[Any, Any, Tensor]]:
        """Each part's choice, inputs and result."""
        y, last = None, self._choices[-1]
        for part, choice, own in zip(self.problem.parts, self._choices, inputs, strict=True):
            operands = own if y is None else own._replace(x=y)
            y = out if choice is last else memory.empty(out, part.out.shape, True, part.out.dtype)
            yield choice, operands, y

    def run(self, inputs: Sequence[Any], out: Tensor | None, region: Region | None) -> Tensor:
        assert out is not None
        for choice, operands, y in self._steps(inputs, out):
            choice.run(operands, y, region)
        return out

    def launches(
        self, inputs: Sequence[Any], out: Tensor, region: Region | None = None
    ) -> Sequence[Link] | None:
        if region is not None:
            return None
        parts = [choice.whole.launches(own, y) for choice, own, y in self._steps(inputs, out)]
        return None if None in parts else [link for each in parts for link in each]
